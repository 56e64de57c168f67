"""Updates in several calls: between begin and end, or between pause and continue."""

import pickle
from contextlib import closing
from http.client import HTTPConnection

import pytest
import torch
from served import NORM, PATIENCE, PROMPT, assert_refuses, assert_serves, halves
from serving import until
from support import assert_matches
from torch_sender import RefusedError

from rollout.errors import StateError
from weight_sync import WeightSync
from weight_sync.deadline import spawn
from weight_sync.manifest import Manifest
from weight_sync.transport.remote import Lease


@pytest.mark.parametrize("way", ["handles", "group", "client", "engine"])
def test_half_an_update_is_refused_until_its_end(server, sender, saved, make_engine, way):
    target = make_engine(saved[0].model) if way == "engine" else server

    def send(tensors):
        if way == "group":
            with sender.group():
                sender.broadcast(tensors)
        else:
            (sender.send_handles if way == "handles" else target.update_weights_from_tensor)(tensors)

    target.begin_weight_update()
    assert_serves(target, saved[0].model, version=0)
    for half in halves(saved[1].model):
        send(half)
        assert_refuses(target)
        assert target.weight_version == 0
    assert target.end_weight_update() == 1
    assert_serves(target, saved[1].model, version=1)


def test_a_full_push_replaces_an_update_that_was_left(server, sender, saved):
    sender.post("begin_weight_update")
    sender.send_handles(halves(saved[1].model)[0])
    with WeightSync(saved[1].model, server) as sync:
        sync.push()
    assert_serves(server, saved[1].model, version=1)
    with pytest.raises(StateError, match="no update has begun"):
        server.end_weight_update()


def test_a_second_begin_does_not_commit_what_the_first_left(server, sender, saved):
    first, rest = halves(saved[1].model)
    for half in (first, rest):
        sender.post("begin_weight_update")
        sender.send_handles(half)
    sender.post("end_weight_update")
    assert_refuses(server)
    sender.send_handles(first)
    assert_serves(server, saved[1].model)


def abandon_an_update(server, sender):
    body = {"manifest": Manifest({NORM: (64,)}, full=False).to_json()}
    hold = Lease(server.channel, PATIENCE)
    hold.open("/weight_sync/updates", body).result(PATIENCE)
    hold.drop()
    raise ConnectionError


def post_bytes(server, body, length=None):
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/update_weights_from_tensor", body, {"Content-Length": str(length or len(body))})
        if connection.getresponse().status in (400, 413):
            raise RefusedError


NAN = {NORM: torch.full([64], torch.nan)}
FAILURES = {
    "a bad value": lambda _, sender: sender.send_handles(NAN),
    "a damaged payload": lambda _, sender: sender.send_pickle(pickle.dumps([NORM])[:-1]),
    "a malformed body": lambda _, sender: sender.post("update_weights_from_tensor", serialized_named_tensors="a"),
    "a malformed broadcast": lambda _, sender: sender.post("update_weights_from_distributed", names=[NORM]),
    "a body that is cut short": lambda server, _: post_bytes(server, b'{"serialized_named_tensors": ["a'),
    "a body that is too large": lambda server, _: post_bytes(server, b"", length=10**12),
    "no such group": lambda server, _: server.update_weights_from_distributed([NORM], ["float32"], [[64]], "none"),
    "the server refuses a client": lambda server, _: server.update_weights_from_tensor({NORM: torch.ones(65)}),
    "a client refuses by itself": lambda server, _: server.update_weights_from_tensor(NAN),
    "a bad option": lambda server, _: server.update_weights_from_tensor({}, load_format="direct"),
    "a client goes": abandon_an_update,
}


@pytest.mark.parametrize("failure", FAILURES)
def test_an_update_with_a_failed_call_cannot_be_committed(server, sender, saved, failure):
    first, rest = halves(saved[1].model)
    server.begin_weight_update()
    sender.send_handles(first)
    with pytest.raises((RefusedError, ValueError, ConnectionError)):
        FAILURES[failure](server, sender)
    with pytest.raises(ValueError, match="one of its calls failed"):
        server.end_weight_update()
    assert_refuses(server)
    server.begin_weight_update()
    sender.send_handles({**first, **rest})
    server.end_weight_update()
    assert_serves(server, saved[1].model, version=1)


def test_requests_that_arrive_meanwhile_wait_and_get_the_new_weights(server, sender, saved):
    first, rest = halves(saved[1].model)
    steps = [
        lambda: sender.post("pause_generation"),
        lambda: sender.post("begin_weight_update"),
        lambda: sender.send_handles(first, weight_version="3"),
        lambda: sender.send_handles(rest, weight_version="3"),
        lambda: sender.post("end_weight_update"),
    ]
    assert_serves(server, saved[0].model)
    calls = []
    for step in steps:
        step()
        calls.append(spawn(lambda: server.rollout([PROMPT], max_new_tokens=3, ignore_eos=True)))
        until(lambda: calls[-1].done() or server.stats()["waiting"] == len(calls))
    assert not any(call.done() for call in calls)
    sender.post("continue_generation")
    for call in calls:
        assert_matches(saved[1].model, call.result(PATIENCE))
        assert call.result().weight_versions == [[3] * 3]


def test_tensors_that_did_not_arrive_in_a_pause_are_named(server, sender, saved):
    log, tensors = server._backend.children[0]._tail, saved[1].model.state_dict()
    log.clear()
    for sent in (tensors, {name: tensor for name, tensor in tensors.items() if name != NORM}):
        server.pause_generation()
        sender.send_handles(sent, "flattened")
        server.continue_generation()
    [warning] = until(lambda: [line for line in list(log) if "between pause_generation and continue" in line])
    assert warning.rstrip().endswith(f"keep their old values: {NORM}")
    assert_serves(server, saved[1].model)
