"""The trainer's side of a push to a pool."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

import ray
import torch
import torch.distributed as dist

from integrations.ray.replies import result
from rollout import StateError
from weight_sync import Broadcaster, Manifest


class Sender:
    """Keeps its group from one push to the next, for as long as the actors stay in it."""

    def __init__(self, coordinator: Any, timeout: float) -> None:
        self._coordinator, self._timeout = coordinator, timeout
        self._broadcaster: Broadcaster | None = None
        self._unclosed: dict[int, str] = {}  # the token of each thread's push
        self._unsettled: str | None = None  # the token of a push of which a bucket may be on its way

    def __reduce__(self) -> tuple[Any, ...]:
        return Sender, (self._coordinator, self._timeout)

    @contextmanager
    def open(self, manifest: Manifest, in_flight: str) -> Iterator[_Update]:
        if dist.is_available() and dist.is_initialized() and dist.get_rank():
            raise ValueError(
                "only rank 0 pushes to a pool. The other ranks of a sharded model call WeightSync(model, []).push() "
                "with it, and those of a whole model do nothing"
            )
        thread, token = threading.get_ident(), uuid.uuid4().hex
        self._end(thread, self._unclosed.get(thread))  # one that was interrupted as its block began or ended
        try:
            try:
                self._unclosed[thread] = token
                receiver_infos, group = result(self._coordinator.open_push.remote(token, manifest, in_flight))
                if self._broadcaster is not None and self._broadcaster.name != group:
                    self.close()
                yield _Update(self, token, manifest, receiver_infos)
            finally:
                self._end(thread, token)
        except KeyboardInterrupt:  # it may have come during the first attempt
            self._end(thread, token)
            raise

    def _end(self, thread: int, token: str | None) -> None:
        if token is None or self._unclosed.get(thread) != token:
            return
        if self._unsettled == token:
            self.close()
        with suppress(StateError):
            result(self._coordinator.close_push.remote(token))
        del self._unclosed[thread]

    def close(self) -> None:
        broadcaster, self._broadcaster = self._broadcaster, None
        if broadcaster is not None:
            broadcaster.close()


class _Update:
    """Packs a bucket and copies it to the host while the actors load the one before."""

    def __init__(self, sender: Sender, token: str, manifest: Manifest, receiver_infos: list[Any]) -> None:
        self._sender = sender
        self._token = token
        self._manifest = manifest
        self._receiver_infos = receiver_infos
        self._linked = True
        self._under_way: tuple[ray.ObjectRef[bool], futures.Future[None] | None] | None = None

    def write(self, bucket: list[tuple[str, torch.Tensor]]) -> None:
        if not bucket:
            return
        self._sender._unsettled = self._token
        broadcaster = self._sender._broadcaster or self._form_group(bucket[0][1].device)
        for meta, buffer in broadcaster.pack(bucket, self._manifest.shapes):
            data = ray.put(buffer.cpu().numpy())
            self._settle()
            reply = self._step("write", meta, data, self._linked)
            self._under_way = reply, broadcaster.send(buffer) if self._linked else None

    def commit(self, version: int | str | None = None) -> int:
        self._settle()
        self._sender._unsettled = None
        number: int = result(self._step("commit", version))
        return number

    def _form_group(self, device: torch.device) -> Broadcaster:
        # Half the time, so that those who wait for an actor that hangs give up before they are taken for hung too.
        seconds = self._sender._timeout / 2
        broadcaster = Broadcaster(self._receiver_infos, device, ray.util.get_node_ip_address(), seconds)
        self._sender._broadcaster = broadcaster
        self._under_way = self._step("join", broadcaster.name, broadcaster.invitations), broadcaster.join()
        return broadcaster

    def _settle(self) -> None:
        """The actors' word counts. If only this end has failed, the next broadcast tells them."""
        if self._under_way is not None:
            (reply, own), self._under_way = self._under_way, None
            self._linked = result(reply)
            if own is not None and self._sender._broadcaster is not None:
                if not self._linked:
                    self._sender._broadcaster.close()
                futures.wait([own])

    def _step(self, name: str, *arguments: Any) -> Any:
        return self._sender._coordinator.push.remote(self._token, name, *arguments)
