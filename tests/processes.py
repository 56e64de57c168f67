"""Questions about processes that may end while they are being asked."""

from contextlib import suppress

import psutil


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE  # a container may not reap orphans
    return True


def descendants(condition):
    """The living ones of which it holds."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # /proc shuts an ending process's files to its user
            if not is_gone(process.pid) and condition(process):
                found.append(process)
    return found
