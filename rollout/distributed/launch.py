"""Starts the workers of a replica, here or on other machines."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from rollout.common.options import EngineOptions
from rollout.common.secret import find_secret
from rollout.distributed import rendezvous
from rollout.distributed.rendezvous import Invitation
from rollout.distributed.tp_driver import START_SECONDS, TPDriver
from rollout.distributed.worker_processes import WorkerProcesses


@contextmanager
def launch_workers(replicas: Sequence[Sequence[torch.device]], options: EngineOptions) -> Iterator[list[TPDriver]]:
    """For each replica's devices on this machine. They are ended only if the block raises."""
    with ExitStack() as undo, ExitStack() as listening:
        starting, drivers = [], []
        for devices in replicas:  # all at once, since importing torch takes seconds
            host, port = options.meeting_point or ("127.0.0.1", 0)
            listener = listening.enter_context(rendezvous.listen(host, port))
            secret = find_secret(options.dist_secret) if options.nnodes > 1 else secrets.token_hex(16)
            invitation = Invitation(host, listener.getsockname()[1], options.tp_size, secret, _patience(options))
            workers = WorkerProcesses(invitation, dict(enumerate(devices)))
            undo.callback(workers.stop, 0)
            starting.append((listener, invitation, workers))
        for listener, invitation, workers in starting:
            connections = rendezvous.accept(listener, invitation, workers.check)
            drivers.append(TPDriver(connections, workers, options.dist_timeout))
            undo.push(lambda _, error, __, driver=drivers[-1]: driver.close(error))  # type: ignore[misc]
        listening.close()
        yield drivers
        undo.pop_all()


def run_node(options: EngineOptions, devices: Sequence[torch.device]) -> None:
    """On a machine other than the first: run its ranks until rank 0 ends."""
    assert options.meeting_point is not None
    invitation = Invitation(
        *options.meeting_point, options.tp_size, find_secret(options.dist_secret), _patience(options)
    )
    workers = WorkerProcesses(invitation, dict(enumerate(devices, options.node_rank * len(devices))))
    try:
        while workers.running:
            workers.check()
            time.sleep(0.1)
        workers.check()
    finally:
        workers.stop(0)


def _patience(options: EngineOptions) -> float:
    return options.dist_timeout if options.nnodes > 1 else max(options.dist_timeout, START_SECONDS)
