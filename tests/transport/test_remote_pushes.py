"""WeightSync and RolloutClient.update_weights_from_tensor, to servers in other processes."""

import copy
import gc
import logging
import os
import socket
import threading

import psutil
import pytest
import requests
import torch
import torch.distributed as dist
from served import NORM, QUERY, assert_serves, halves, mapped_files, process_of
from serving import until
from support import tiny_model

from rollout import RolloutClient, RolloutEngine
from weight_sync import WeightSync
from weight_sync.manifest import Manifest
from weight_sync.transport import control_socket, senders, staging
from weight_sync.transport.remote import ask
from weight_sync.transport.selection import Links

TRANSPORTS = ["ipc", "nccl"]


@pytest.fixture(scope="module")
def checksum_of_b(saved):
    """After a direct push."""

    with RolloutEngine(saved[0].model, device="cpu", max_running_requests=4) as engine:
        before = engine.weights_checksum()
        WeightSync(saved[1].model, engine, "direct").push()
        assert engine.weights_checksum() != before
        return engine.weights_checksum()


def links_of(client):
    return ask(client.channel, 30)().links


@pytest.mark.parametrize(("transport", "way"), [("ipc", "handles"), ("nccl", "broadcast"), ("auto", "handles")])
def test_two_servers_and_an_engine(server, second, saved, make_engine, checksum_of_b, caplog, transport, way):
    receivers = [server, second, *([make_engine(saved[0].model)] if transport == "auto" else [])]
    second.update_weight_version(4)
    for receiver in receivers:
        assert_serves(receiver, saved[0].model)
    with caplog.at_level(logging.INFO, "rollout"), WeightSync(saved[1].model, receivers, transport) as sync:
        assert sync.push() == 5
    ways = [message.split()[-1] for message in caplog.messages if message.startswith("Weights go")]
    assert ways == [way] * (1 if way == "broadcast" else 2)
    for receiver in receivers:
        assert_serves(receiver, saved[1].model, version=5)
        assert receiver.weights_checksum() == checksum_of_b
    assert links_of(server) == links_of(second) == []


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_versions_and_labels_over_one_link(server, saved, transport):
    model = copy.deepcopy(saved[0].model)
    with WeightSync(model, server, transport) as sync:
        with torch.inference_mode():  # buffers that are made here must take writes outside too
            assert sync.push() == 1
        link = links_of(server)
        for step, (version, number, label) in enumerate([(7, 7, "7"), ("step 9", 8, "step 9"), (None, 9, "9")], 1):
            model.load_state_dict(saved[step % 2].model.state_dict())
            assert sync.push(version) == number
            assert server.stats()["weight_label"] == label
            assert_serves(server, model, version=number)
        assert links_of(server) == link != []


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_senders_process_is_left_as_it_was(server, saved, process_group, monkeypatch, transport):
    def state():
        world = dist.distributed_c10d._world
        groups = dict(world.pg_map), dict(world.pg_names), world.group_count
        return groups, dict(os.environ), torch.get_rng_state().tolist(), torch.multiprocessing.get_sharing_strategy()

    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")  # as under torchrun
    before = state()
    with WeightSync(saved[1].model, server, transport) as sync:
        sync.push()
        assert state() == before
    dist.all_reduce(torch.ones(1))
    assert_serves(server, saved[1].model)


def test_auto_broadcasts_to_a_server_that_shares_no_memory(server, saved, monkeypatch, tmp_path):
    monkeypatch.setattr(staging, "SHARED_FOLDER", tmp_path)
    with WeightSync(saved[1].model, server, "ipc") as sync, pytest.raises(ConnectionError, match="shared memory"):
        sync.push()
    with WeightSync(saved[1].model, server) as sync:
        sync.push()
    assert_serves(server, saved[1].model, version=1)
    assert not any(tmp_path.iterdir())


def test_ipc_does_not_reach_another_machine(server, saved, monkeypatch):
    monkeypatch.setattr(staging, "machine_name", lambda: "another")
    with WeightSync(saved[1].model, server, "ipc") as sync, pytest.raises(ValueError, match="another machine"):
        sync.push()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_link_that_was_cut_between_pushes_is_made_again(server, saved, transport):
    with WeightSync(saved[1].model, server, transport) as sync:
        sync.push()
        [link] = links_of(server)
        server.channel.call("DELETE", f"/holds/{link}")
        server.update_weights_from_disk(saved[0].folder)
        assert sync.push() == 3
    assert_serves(server, saved[1].model)


def test_tensors_from_a_client_in_any_dtype(server, saved):
    first, rest = halves(saved[1].model)
    assert server.update_weights_from_tensor({name: tensor.double() for name, tensor in first.items()}) == 1
    assert server.update_weights_from_tensor(iter(rest.items()), weight_version=6) == 6
    assert_serves(server, saved[1].model, version=6)
    assert links_of(server) == []


def test_every_route_for_weights_needs_the_key(second, saved):
    with RolloutClient(second.url, "wrong") as stranger, pytest.raises(PermissionError):
        WeightSync(saved[1].model, stranger).push()
    paths = requests.get(f"{second.url}/openapi.json", headers={"Authorization": "Bearer key"}).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods if "weight" in path]
    assert len(routes) > 15
    assert {requests.request(method, second.url + path, json={}).status_code for method, path in routes} == {401}
    assert_serves(second, saved[0].model, version=0)


def misspell(model):
    model.model.nrom = model.model._modules.pop("norm")


def resize(model):
    model.model.norm.weight = torch.nn.Parameter(torch.ones(65))


def poison(model):
    model.model.norm.weight.data[3] = torch.nan


def remove(model):
    del model.model.norm


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("spoil", [misspell, resize, poison, remove])
def test_a_bad_tensor_is_named_and_nothing_is_written(server, saved, transport, spoil):
    model = copy.deepcopy(saved[1].model)
    spoil(model)
    name = "model.nrom.weight" if spoil is misspell else NORM
    with WeightSync(model, server, transport) as sync:
        with pytest.raises(ValueError, match=name):
            sync.push()
        if spoil is not remove:
            with pytest.raises(ValueError, match=name):
                server.update_weights_from_tensor(model.state_dict())
        assert_serves(server, saved[0].model, version=0)
        model.model._modules.pop("nrom", None)
        model.model.norm = saved[1].model.model.norm
        sync.push()
    assert_serves(server, saved[1].model, version=1)


def test_another_model_of_the_same_shapes_is_refused(server, saved):
    with WeightSync(tiny_model(rms_norm_eps=0.1), server) as sync, pytest.raises(ValueError, match="norm_eps"):
        sync.push()
    assert_serves(server, saved[0].model, version=0)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("tensor", [torch.ones(32, 128), torch.full((64, 64), torch.nan)], ids=["shape", "nan"])
def test_a_bucket_that_belies_its_manifest_is_refused(server, saved, transport, tensor):
    shapes, links = {QUERY: (64, 64)}, Links(transport, 30, None)

    def push():
        [link] = links.to([ask(server.channel, 30)()], shapes, torch.device("cpu"))
        with link.open_update(Manifest(shapes, full=False)) as update:
            update.write([(QUERY, tensor)])
            update.commit()

    with pytest.raises(ValueError, match=QUERY):
        push()
    links.close()
    assert_serves(server, saved[0].model, version=0)
    assert mapped_files(process_of(server).pid, "weight-sync-") == []


def test_200_pushes_by_handles_hold_no_more_than_20(server, saved):
    model, processes = copy.deepcopy(saved[0].model), [psutil.Process(), psutil.Process(process_of(server).pid)]

    def holdings():
        gc.collect()
        files = [mapped_files(process.pid, "weight-sync-") for process in processes]
        counts = [count for process in processes for count in (process.num_fds(), process.num_threads())]
        return files, torch.tensor(counts), torch.tensor([process.memory_info().rss for process in processes])

    threads = threading.active_count()
    with WeightSync(model, server, "ipc") as sync:
        for step in range(200):
            model.model.norm.weight.data += 0.001
            sync.push()
            if step == 19:
                files, counts, memory = holdings()
        until(lambda: max(holdings()[1] - counts) <= 3)  # the last push's connection and threads take a moment
        [[own], [theirs]], _, later = holdings()
        assert [[own], [theirs]] == files
        assert own == theirs
        assert not os.path.lexists(own)
        assert (later - memory).max() < 8 << 20  # a pair of buffers for each push would be 28 MiB
    assert_serves(server, model, version=200)
    assert holdings()[0] == [[], []]
    until(lambda: threading.active_count() <= threads)


@pytest.mark.parametrize("reachable", [True, False])
def test_buckets_are_announced_by_http_only_without_the_control_socket(server, saved, monkeypatch, reachable):
    actions, post = [], senders._post
    monkeypatch.setattr(senders, "_post", lambda *call: actions.append(call[1]) or post(*call))
    if not reachable:
        monkeypatch.setattr(socket.socket, "listen", lambda *_: None)
    with WeightSync(saved[1].model, server, "ipc") as sync:
        sync.push()
    assert set(actions) == {"bell" if reachable else "buckets", "commit"}
    assert_serves(server, saved[1].model, version=1)


@pytest.mark.parametrize("message", [[2, [QUERY]], [0, [1]], [0, QUERY], {"slot": 0}, [0, ["other"]]], ids=str)
def test_a_bad_announcement_is_refused(server, saved, monkeypatch, message):
    send = control_socket.ControlSocket.send
    monkeypatch.setattr(control_socket.ControlSocket, "send", lambda self, _, seconds: send(self, message, seconds))
    with WeightSync(saved[1].model, server, "ipc") as sync, pytest.raises(ValueError, match=r"announced as|manifest"):
        sync.push()
    assert_serves(server, saved[0].model, version=0)
