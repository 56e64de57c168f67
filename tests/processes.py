"""The processes that tests start. One may end while it is being asked about."""

import os
import pickle
from contextlib import suppress
from pathlib import Path

import psutil


def python_path(*folders):
    """A child's PYTHONPATH, on which it also finds our `sitecustomize`."""
    return os.pathsep.join(str(folder) for folder in (Path(__file__).with_name("startup"), *folders) if folder)


def share_exports(file):
    """Saves what transformers has found in its models' sources, for our `sitecustomize` in every later child."""
    import transformers
    from transformers.utils.import_utils import define_import_structure

    models = Path(transformers.__file__).with_name("models")
    calls = (str(models), "models"), (str(models / "__init__.py"), None)
    file.write_bytes(pickle.dumps({call: define_import_structure(*call) for call in calls}))
    os.environ["TESTS_EXPORTS_FILE"] = str(file)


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
