"""Ends a server when the process that launched it has gone, however that went."""

import os
import shutil
import signal
import threading
import time

_GRACE_SECONDS = 5


def follow_owner(pid: int, folder: str | None) -> None:
    """`folder` is removed even if the server is too stuck to do that itself."""

    # Not the kernel's parent-death signal, which fires when the launching thread ends, nor the end of a pipe, which
    # the owner's forked children would hold open.
    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=watch, name="rollout-owner", daemon=True).start()
