"""Ctrl-C at a chosen point of a call."""

import itertools
import sys
from collections import Counter


def _interrupt_when(work, is_due):
    """Ctrl-C arrives as a Python function starts or a C function returns. Here it does at the first that `is_due`.

    Returns whether there was one, and the exception if that came out.
    """
    struck = []

    def profile(frame, event, _):
        if event in ("call", "c_return") and is_due(frame, event):
            struck.append(event)
            raise KeyboardInterrupt  # which also ends the profiling

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt as error:
        return True, error  # in no variable, with which its traceback would make a cycle
    finally:
        sys.setprofile(None)
    return bool(struck), None


def interrupt(work, step):
    """At the start or return of this number."""
    steps = itertools.count()
    return _interrupt_when(work, lambda frame, event: next(steps) == step)


class Sweep:
    """Interrupts one piece of work at one point after another, as `interrupt` does.

    A point is a call stack. One that keeps coming up, as in a loop over tensors, counts only the first two times.
    With `files`, only the calls that are made from those count.
    """

    def __init__(self, stride=1, files=None):
        self.step, self._stride, self._files, self._seen, self._left = 0, stride, files, Counter(), 0

    def interrupt(self, work):
        """Returns whether the work had another point, and the exception if that came out."""
        steps = itertools.count(1)

        def is_due(frame, event):
            if not self._counts(frame.f_back if event == "call" else frame) or (step := next(steps)) <= self.step:
                return False
            self.step, point = step, (event, *_stack(frame))
            self._seen[point] += 1
            self._left -= self._seen[point] <= 2
            if self._left >= 0:
                return False
            self._left = self._stride - 1
            return True

        return _interrupt_when(work, is_due)

    def _counts(self, caller):
        return self._files is None or (caller is not None and caller.f_code.co_filename in self._files)


def _stack(frame):
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back
