"""A trainer that goes so far with a push, says "there", and waits to be killed: URL FOLDER TRANSPORT STAGE."""

import sys
import threading
from pathlib import Path

import torch
from safetensors.torch import load_file

from rollout import RolloutClient
from weight_sync.manifest import Manifest
from weight_sync.transport.broadcast import BroadcastGroup
from weight_sync.transport.remote import ask
from weight_sync.transport.selection import Links


def stop(*_):
    print("there", flush=True)
    threading.Event().wait()


def stop_at_the_third(function):
    calls = iter([function, function, stop])

    def call(*args):
        return next(calls)(*args)

    return call


if __name__ == "__main__":
    url, folder, transport, stage = sys.argv[1:]
    tensors = load_file(Path(folder) / "model.safetensors")
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    client, links = RolloutClient(url), Links(transport, 600, None)
    if stage == "joining":
        BroadcastGroup.join = stop
    [link] = links.to([ask(client.channel, 600)()], shapes, torch.device("cpu"))
    with link.open_update(Manifest(shapes, full=True)) as update:
        if stage == "written" and transport == "nccl":  # the server is told of a bucket that never comes
            BroadcastGroup.broadcast = stop_at_the_third(BroadcastGroup.broadcast)
        update.write(list(tensors.items()))
        if stage == "written":
            stop()
        update.commit()
    if stage == "closed":
        links.close()
