"""Ctrl-C at a chosen point of a call."""

import itertools
import sys
from collections import Counter


def interrupt(work, step):
    """Ctrl-C arrives as a Python function starts or a C function returns. Here it does at the one of this number.

    Returns whether the work had so many, and the exception if that came out.
    """
    steps = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt  # which also ends the profiling

    try:
        sys.setprofile(profile)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return True, error  # in no variable, with which its traceback would make a cycle
    return next(steps) > step, None


class Sweep:
    """Interrupts one piece of work at one point after another, as `interrupt` does.

    A point is a call stack. One that keeps coming up, as in a loop over tensors, counts only the first two times.
    With `files`, only the calls that are made from those count.
    """

    def __init__(self, stride=1, files=None):
        self.step, self._stride, self._files, self._seen, self._left = 0, stride, files, Counter(), 0

    def interrupt(self, work):
        """Returns whether the work had another point, and the exception if that came out."""
        steps, struck = itertools.count(1), []

        def profile(frame, event, _):
            if event not in ("call", "c_return") or not self._counts(frame.f_back if event == "call" else frame):
                return
            if (step := next(steps)) > self.step:
                self.step, point = step, (event, *_stack(frame))
                self._seen[point] += 1
                self._left -= self._seen[point] <= 2
                if self._left < 0:
                    self._left = self._stride - 1
                    struck.append(point)
                    raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            work()
        except KeyboardInterrupt as error:
            return True, error
        finally:
            sys.setprofile(None)
        return bool(struck), None

    def _counts(self, caller):
        return self._files is None or (caller is not None and caller.f_code.co_filename in self._files)


def _stack(frame):
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back
