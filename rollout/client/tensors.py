"""Some tensors, or an adapter, to a server, by WeightSync's transports. Imported on demand, because it needs torch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any, cast

import torch

from rollout.common import checks
from rollout.layers.quantization import Incoming
from rollout.weights.update import Versions, check_sglang_options, gather_tensors
from weight_sync.deadline import finish, spawn
from weight_sync.manifest import Bucket, Manifest
from weight_sync.modes import keeping_grad_mode
from weight_sync.sources.model import ModelSource
from weight_sync.sources.survey import magnitudes
from weight_sync.transport import remote
from weight_sync.transport.selection import Links

_SECONDS, _REPORT_SECONDS = 600, 10


def send_tensors(
    channel: remote.Channel,
    named_tensors: Any,
    load_format: Any,
    flush_cache: Any,
    weight_version: int | str | None,
    in_flight: str,
) -> int:
    """Each call makes a link to the server and closes it again. `WeightSync` keeps its link."""
    try:
        check_sglang_options(load_format, flush_cache)
        return _send(channel, named_tensors, weight_version, in_flight)
    except BaseException as error:
        # The server may not have seen this call at all, and end_weight_update() would commit the others without it.
        with suppress(Exception):
            report = spawn(channel.call, "POST", "/weight_sync/failures", {"reason": ascii(error)[:500]})
            finish([report], _REPORT_SECONDS, "reporting the failure")
        raise


def _send(channel: remote.Channel, named_tensors: Any, version: int | str | None, in_flight: str) -> int:
    Versions.check(version)
    server = remote.ask(channel, _SECONDS)()
    bucket = gather_tensors(named_tensors, server.tied)
    shapes = {name: tuple(tensor.shape) for name, tensor in bucket}
    manifest = Manifest(shapes, full=False, magnitudes=magnitudes(dict(bucket)))
    return _deliver(server, manifest, [bucket], bucket[0][1].device, version, in_flight)


def send_live_adapter(
    channel: remote.Channel, lora_name: Any, lora_path: torch.nn.Module, in_flight: str, check_base: bool
) -> None:
    from rollout.weights.adapters import read_live_adapter  # which imports transformers

    source = ModelSource(lora_path)
    manifest, buckets = read_live_adapter(checks.string("lora_name", lora_name), source).for_base(check_base)
    _deliver(remote.ask(channel, _SECONDS)(), manifest, buckets(), source.read(lora_name).device, None, in_flight)


def send_adapter(
    channel: remote.Channel, lora_name: Any, tensors: Any, config_dict: Any, in_flight: str, check_base: bool
) -> None:
    from rollout.weights.adapters import read_adapter

    settings = checks.mapping("config_dict", config_dict)
    bucket = gather_tensors(tensors)
    manifest, buckets = read_adapter(checks.string("lora_name", lora_name), settings, dict(bucket)).for_base(check_base)
    _deliver(remote.ask(channel, _SECONDS)(), manifest, buckets(), bucket[0][1].device, None, in_flight)


@keeping_grad_mode()
def _deliver(
    server: remote.Server,
    manifest: Manifest,
    buckets: Iterable[Incoming],
    device: torch.device,
    version: int | str | None,
    in_flight: str,
) -> int:
    with closing(Links("auto", _SECONDS, address=None)) as links:
        [link] = links.to([server], manifest.shapes, device)
        with link.open_update(manifest, in_flight) as update:
            for bucket in buckets:
                update.write(cast(Bucket, bucket))  # only a checkpoint's hold packed matrices
            return update.commit(version)
