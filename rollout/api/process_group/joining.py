"""From a trainer's process group to channels between its ranks. The group is used for nothing else."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from rollout.common.options import EngineOptions
from rollout.core.placement import pick_device
from rollout.distributed import rendezvous
from weight_sync.sources.model import ModelSource
from weight_sync.transport.staging import machine_name

T = TypeVar("T")


class Joined(NamedTuple):
    rank: int
    options: EngineOptions  # with this rank's device
    connections: list[socket.socket]  # to every other rank, or to rank 0
    seeds: list[tuple[int | None, int]]  # each rank's random_seed, and its rank among all of the trainer's


def join(group: Any, model: Any, given: Mapping[str, Any]) -> Joined:
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    facts = _gather(group, lambda: (_parse(model, given, size), machine_name(), dist.get_rank()))
    options = facts[rank][0]
    common = [vars(replace(each, device=None, random_seed=None)) for each, *_ in facts]
    for other, values in enumerate(common):
        names = [name for name, value in values.items() if value != common[0][name]]
        if names:
            raise ValueError(f"ranks 0 and {other} differ in {names[0]}, but they make one engine")
    seeds = [(each.random_seed, overall) for each, _, overall in facts]

    with ExitStack() as stack:
        listeners = []

        def invite() -> rendezvous.Invitation | None:
            if rank:
                return None
            local = len({machine for _, machine, _ in facts}) == 1
            host, port = options.dist_init_addr or ("127.0.0.1" if local else _own_address(), 0)
            listeners.append(stack.enter_context(rendezvous.listen(host, port)))
            port = listeners[0].getsockname()[1]
            return rendezvous.Invitation(host, port, size, secrets.token_hex(16), options.dist_timeout)

        invitation = _gather(group, invite)[0]
        assert invitation is not None
        if rank:
            return Joined(rank, options, [rendezvous.connect(invitation, rank)], seeds)
        return Joined(rank, options, rendezvous.accept(listeners[0], invitation, lambda: None), seeds)


def _parse(model: Any, given: Mapping[str, Any], size: int) -> EngineOptions:
    options = EngineOptions.parse({**given, "tp_size": given.get("tp_size") or size})
    if options.tp_size != size:
        raise ValueError(f"tp_size={options.tp_size}, but process_group has {size} ranks")
    if options.dp_size > 1 or options.devices is not None or options.nnodes > 1:
        raise ValueError(
            "with process_group, each rank has its own device and machine, so dp_size, devices and nnodes do not "
            "apply. For replicas, make an engine on each of several groups"
        )
    live = isinstance(model, torch.nn.Module)
    return replace(options, device=pick_device(options, ModelSource(model).read().device if live else None))


def _gather(group: Any, attempt: Callable[[], T]) -> list[T]:
    """Every rank's result. If one refuses, all do."""
    try:
        own: T | ValueError = attempt()
    except ValueError as error:
        own = error
    results: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(results, own, group)
    for rank, result in enumerate(results):
        if isinstance(result, ValueError):
            raise ValueError(f"rank {rank}: {result}")
    return results


def _own_address() -> str:
    """That of the interface which leads to torchrun's master. Connecting a datagram socket sends nothing."""
    try:
        family, *_, master = socket.getaddrinfo(os.environ.get("MASTER_ADDR") or socket.gethostname(), 1)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ValueError(f"this machine's address is unknown ({error}); pass dist_init_addr") from None
