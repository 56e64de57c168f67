"""Ctrl-C at a chosen point of a call."""

import itertools
import sys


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
