"""SGLang's weight update groups, hosted by a sender that has only torch."""

import time

import pytest
import torch
from served import NORM, PATIENCE, assert_serves, halves
from torch_sender import RefusedError, TorchSender, own_port

from weight_sync.deadline import spawn


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("way", ["routes", "client", "engine"])
def test_a_model_in_two_calls(server, sender, saved, make_engine, way, flattened):
    target = make_engine(saved[0].model) if way == "engine" else server
    receiver = None if way == "routes" else target
    assert_serves(target, saved[0].model)
    with sender.group(receiver):
        for half in halves(saved[1].model):
            sender.broadcast(half, flattened, receiver, weight_version="5", flush_cache=False)
    assert_serves(target, saved[1].model, version=5)
    with pytest.raises(ValueError, match="no weight update group 'weights'"):
        target.destroy_weights_update_group("weights")


@pytest.mark.parametrize("flattened", [False, True])
def test_a_refused_call_still_receives_so_the_group_goes_on(server, sender, saved, flattened):
    tensors = saved[1].model.state_dict()
    calls = [
        ("model.nrom.weight", {"model.nrom.weight": torch.ones(64), **tensors}, {}),
        (NORM, {**tensors, NORM: torch.ones(65)}, {}),
        (NORM, {**tensors, NORM: torch.full([64], torch.inf)}, {}),
        ("odd", {"odd": torch.ones(3, dtype=torch.uint8), **tensors}, {}),  # which leaves the others unaligned
        ("in_flight", tensors, {"in_flight": "never"}),
        ("weight version", tensors, {"weight_version": -1}),
    ]
    with sender.group():
        for words, sent, fields in calls:
            with pytest.raises(RefusedError, match=words):
                sender.broadcast(sent, flattened, **fields)
        assert_serves(server, saved[0].model, version=0)
        sender.broadcast(tensors, flattened, flush_cache=None, abort_all_requests=None)
    assert_serves(server, saved[1].model, version=1)


@pytest.mark.parametrize(
    "fields", [{"dtypes": ["float33"]}, {"shapes": [[-1]]}, {"shapes": None}, {"abort_all_requests": "perhaps"}]
)
def test_a_call_that_cannot_be_received_fails_the_senders_broadcast(server, sender, saved, fields):
    with sender.group():
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=r"[Cc]onnection|[Ss]ocket"):
            sender.broadcast({NORM: torch.ones(64)}, **fields)
        assert time.monotonic() - start < PATIENCE / 2
    assert_serves(server, saved[0].model, version=0)


def test_a_broadcast_shorter_than_announced_is_refused(server, sender, saved):
    with sender.group(), pytest.raises(RefusedError, match=NORM):
        sender.broadcast({NORM: torch.ones(64, dtype=torch.bfloat16)}, dtypes=["float32"])
    assert_serves(server, saved[0].model, version=0)


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("sent", [65, 1 << 22])
def test_a_broadcast_longer_than_announced_is_refused_and_ends_nothing(server, sender, saved, sent, flattened):
    with sender.group(), pytest.raises(RefusedError, match="more than the 256 bytes"):
        sender.broadcast({NORM: torch.ones(sent)}, flattened, shapes=[[64]])
    assert_serves(server, saved[0].model, version=0)
    with sender.group():
        sender.broadcast(saved[1].model.state_dict())
    assert_serves(server, saved[1].model, version=1)


def test_ranks_that_pass_a_broadcast_on_outlive_one_that_is_too_long(saved, make_engine):
    """Of four ranks, the second stands between the sender and the last."""
    engine, sender = make_engine(saved[0].model, dp_size=3, dist_timeout=PATIENCE), TorchSender(None, dp_size=3)
    with sender.group(engine):
        sender.broadcast(saved[1].model.state_dict(), receiver=engine)
        with pytest.raises((RuntimeError, ValueError, ConnectionError)):
            sender.broadcast({NORM: torch.ones(1000)}, receiver=engine, shapes=[[64]])
    assert_serves(engine, saved[1].model, version=1)


def test_a_trainer_that_goes_during_a_call_fails_it_and_another_can_come(server, sender, saved):
    with own_port() as port:
        sender.join(port)
        call = spawn(server.update_weights_from_distributed, [NORM], ["float32"], [[64]], sender.name)
        sender.leave()
        with pytest.raises(ConnectionError, match="broadcast"):
            call.result(PATIENCE)
    assert_serves(server, saved[0].model, version=0)
    with sender.group():
        sender.broadcast(saved[1].model.state_dict())
    assert_serves(server, saved[1].model, version=1)


def test_a_trainer_that_never_comes_is_an_error_by_the_deadline(saved, make_engine):
    engine = make_engine(saved[0].model, dist_timeout=0.3)
    with own_port() as port, pytest.raises(TimeoutError, match="joining"):
        engine.init_weights_update_group("127.0.0.1", port, 1, 2, backend="gloo")
    assert_serves(engine, saved[0].model)


def test_a_new_trainer_on_the_port_of_one_that_never_came(sender, saved, make_engine):
    """The abandoned attempt to join must not take the place of the new one."""
    engine = make_engine(saved[0].model)
    with own_port() as port:
        first = spawn(engine.init_weights_update_group, "127.0.0.1", port, 1, 2, sender.name, "gloo")
        time.sleep(0.1)
        while not first.done():  # until the group is there to be left
            try:
                engine.destroy_weights_update_group(sender.name)
            except ValueError:
                time.sleep(0.01)
        assert isinstance(first.exception(), ConnectionError)

        def late(**fields):
            time.sleep(1.5)  # so that the first attempt, if it goes on, finds the store first
            engine.init_weights_update_group(**fields)

        try:
            spawn(sender.join, port, late).result(PATIENCE / 2)
            sender.broadcast(saved[1].model.state_dict(), receiver=engine)
        finally:
            sender.leave()
    assert_serves(engine, saved[1].model, version=1)


@pytest.mark.parametrize(
    "fields",
    [{"master_port": "http"}, {"rank_offset": 0}, {"rank_offset": 2}, {"world_size": 1}, {"backend": "mpi"}],
    ids=str,
)
def test_a_bad_group_is_refused_at_once(sender, fields):
    with own_port() as port:
        good = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        with pytest.raises(RefusedError, match=next(iter(fields))):
            sender.post("init_weights_update_group", **{**good, "backend": "gloo", **fields})
