"""Runs first in each Python that the tests start, and takes work out of its imports."""

import gc
import os
import sys
from importlib.machinery import PathFinder

_USUAL = gc.get_threshold()


def _restore(phase, info):
    """A server freezes its heap once it has loaded. Its limits are then tested with the collector that users have."""
    if gc.get_freeze_count():
        gc.set_threshold(*_USUAL)
        gc.callbacks.remove(_restore)


gc.set_threshold(50_000)  # or collecting takes a sixth of the time of the imports
gc.callbacks.append(_restore)


class _KnownExports:
    """transformers reads every model's source to learn what it exports. `processes.share_exports` has saved that."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "transformers.utils.import_utils" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            import pickle
            from pathlib import Path

            execute(module)
            known = pickle.loads(Path(os.environ["TESTS_EXPORTS_FILE"]).read_bytes())
            scan = module.define_import_structure
            module.define_import_structure = lambda at, prefix=None: known.get((str(at), prefix)) or scan(at, prefix)

        spec.loader.exec_module = execute_and_patch
        return spec


if "TESTS_EXPORTS_FILE" in os.environ:
    sys.meta_path.insert(0, _KnownExports)
