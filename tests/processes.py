"""The processes that tests start. One may end while it is being asked about."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def python_path(*folders):
    """A child's PYTHONPATH, on which it also finds our `sitecustomize`."""
    return os.pathsep.join(str(folder) for folder in (Path(__file__).with_name("startup"), *folders) if folder)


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
