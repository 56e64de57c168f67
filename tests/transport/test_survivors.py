"""One side stops: the other gets an error by a deadline, serves no mix, and can be linked again."""

import copy
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from processes import python_path
from served import PATIENCE, assert_refuses, assert_serves, mapped_files, process_of
from serving import until
from torch_sender import own_port

from rollout import RolloutClient
from weight_sync import WeightSync
from weight_sync.deadline import spawn
from weight_sync.manifest import Manifest
from weight_sync.transport import links
from weight_sync.transport.broadcast import BroadcastGroup
from weight_sync.transport.remote import ask
from weight_sync.transport.selection import Links

HERE = Path(__file__).parent


@contextmanager
def trainer(server, saved, transport, stage):
    command = [sys.executable, HERE / "doomed_trainer.py", server.url, saved.folder, transport, stage]
    environment = {**os.environ, "PYTHONPATH": python_path(HERE.parents[1]), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_a_new_trainer_mends(server, model, transport):
    with WeightSync(model, server, transport, timeout=PATIENCE) as sync:
        assert sync.push() == 1
    assert_serves(server, model, version=1)


@pytest.mark.parametrize(("transport", "stage"), [("ipc", "written"), ("nccl", "written"), ("nccl", "joining")])
def test_a_trainer_is_killed(server, saved, transport, stage):
    with trainer(server, saved[1], transport, stage) as process:
        assert "there\n" in iter(process.stdout.readline, "")
    if stage == "joining":
        assert_serves(server, saved[0].model, version=0)
    else:
        spawn(assert_refuses, server).result(PATIENCE)  # long before the trainer's own timeout
    until(lambda: not ask(server.channel, PATIENCE)().links)
    until(lambda: not mapped_files(process_of(server).pid, "weight-sync-"))
    assert_a_new_trainer_mends(server, saved[1].model, transport)


def test_a_trainer_that_ends_right_after_a_broadcast_ends_well(server, saved):
    with trainer(server, saved[1], "nccl", "closed") as process:
        assert process.wait(PATIENCE) == 0
    assert_serves(server, saved[1].model, version=1)


@contextmanager
def open_push(server, model, transport, seconds):
    """The link has all the time it needs to form, and the update only so many seconds."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    with closing(Links(transport, PATIENCE, None)) as made:
        [link] = made.to([ask(server.channel, PATIENCE)()], shapes, torch.device("cpu"))
        link.seconds = seconds
        with link.open_update(Manifest(shapes, full=True)) as update:
            yield update


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
@pytest.mark.parametrize("count", [0, 20])
def test_a_trainer_that_is_silent_past_its_timeout(server, saved, transport, count):
    pairs = list(saved[1].model.state_dict().items())

    def push():
        with open_push(server, saved[1].model, transport, seconds=1.5) as update:
            update.write(pairs[:count])
            if count:
                assert_refuses(server)  # once the server has given up
            else:
                assert_serves(server, saved[0].model, version=0)
            update.write(pairs[count:])
            update.commit()

    with pytest.raises(ConnectionError, match="given up this push"):
        push()
    assert_a_new_trainer_mends(server, saved[1].model, transport)


def test_a_trainer_that_fails_before_a_broadcast_does_not_wait_for_its_timeout(server, saved, monkeypatch):
    def fail(self, bucket):
        time.sleep(0.2)  # the server now waits for the bucket
        raise MemoryError

    with monkeypatch.context() as patch, WeightSync(saved[1].model, server, "nccl") as sync:
        patch.setattr(BroadcastGroup, "broadcast", fail)
        assert isinstance(spawn(sync.push).exception(9), MemoryError)
    assert_serves(server, saved[0].model, version=0)


def test_a_server_that_is_not_there(saved):
    with own_port() as port, RolloutClient(f"http://127.0.0.1:{port}") as client:
        sync = WeightSync(saved[1].model, client)
        with pytest.raises(ConnectionError, match="does not answer"):
            sync.push()


def test_a_server_is_killed_in_mid_push_and_started_again(server, second, spare, saved, make_engine, monkeypatch):
    """It comes back in bf16, and without the base of the LoRA model, so everything about its link is new."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(saved[1].model), config).eval()
    send, doomed = links._Update._send, process_of(second)

    def kill_and_send(update):
        doomed.kill()
        doomed.wait()
        send(update)

    with RolloutClient(second.url, "key") as client:
        syncs = [WeightSync(model, [server, client], transport, timeout=PATIENCE) for transport in ("ipc", "nccl")]
        try:
            for sync in syncs:
                sync.push()
            with monkeypatch.context() as patch:
                patch.setattr(links._Update, "_send", kill_and_send)
                assert isinstance(spawn(syncs[1].push).exception(PATIENCE / 2), ConnectionError)
            spare.start(dtype="bfloat16")
            direct = make_engine(saved[0].model, dtype="bfloat16", device="cpu")
            WeightSync(model, direct).push()
            for sync in syncs:  # the first has not noticed anything yet
                client.update_weights_from_disk(saved[0].folder)
                version = sync.push()
                assert_serves(server, model, version)
                assert (client.weight_version, client.weights_checksum()) == (version, direct.weights_checksum())
            with own_port() as port, open_push(client, saved[1].model, "nccl", PATIENCE):
                link = {"kind": "gloo", "address": "127.0.0.1", "port": port, "rank": 1, "size": 2, "timeout": 600}
                with closing(client.channel.events("/weight_sync/links", {"link": link})):
                    process = process_of(spare.client)
                    spare.stop()  # with an update open, and a link whose trainer never comes
            assert process.returncode == 0
        finally:
            for sync in syncs:
                sync.close()
            spare.stop()
