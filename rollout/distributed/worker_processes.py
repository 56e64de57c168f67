"""Workers in processes of their own."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

import torch

from rollout.distributed.rendezvous import Invitation

_STOP_SECONDS = 5
# The child takes this process's search path, so that it runs this copy of the package, installed or not.
_START = (
    "import json, sys; order = json.load(sys.stdin); sys.path[:] = order.pop('path'); "
    "from rollout.distributed.tp_worker import main; main(**order)"
)


class WorkerProcesses:
    def __init__(self, invitation: Invitation, devices: Mapping[int, torch.device]) -> None:
        """`devices` are those of this machine's ranks. Rank 0 is not started."""
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._owner = os.getpid()
        try:
            for rank, device in devices.items():
                if rank:
                    self._start(invitation, rank, device, crowded=list(devices.values()).count(device) > 1)
        except BaseException:
            self.stop(0)
            raise

    def _start(self, invitation: Invitation, rank: int, device: torch.device, crowded: bool) -> None:
        environment = dict(os.environ)
        if crowded and device.type == "cuda":  # NCCL takes two ranks on one GPU only from different hosts
            environment["NCCL_HOSTID"] = f"rollout-{self._owner}-{rank}"
        process = self._processes[rank] = subprocess.Popen(
            [sys.executable, "-I" if sys.flags.isolated else "-u", "-c", _START],
            stdin=subprocess.PIPE,
            env=environment,
            cwd="/",
            start_new_session=True,  # Ctrl-C is the owner's, who may catch it and go on
        )
        order = {
            "path": [os.path.realpath(entry) for entry in sys.path],
            "invitation": invitation,
            "rank": rank,
            "device": str(device),
            "owner": self._owner,
            "threads": torch.get_num_threads(),
        }
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # not the command line, where other users could read the secret
            process.stdin.write(json.dumps(order).encode())

    @property
    def running(self) -> bool:
        return any(process.poll() is None for process in self._processes.values())

    def check(self) -> None:
        for rank, process in self._processes.items():
            code = process.poll()
            if code:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
                raise ConnectionError(f"rank {rank} {how}")

    def stop(self, patience: float = _STOP_SECONDS) -> None:
        """They end by themselves once their channels are closed."""
        if os.getpid() != self._owner:
            return
        deadline = time.monotonic() + patience
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
        for process in self._processes.values():
            process.wait()
