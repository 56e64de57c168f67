"""Ctrl-C at every call of a push to a server."""

import pytest
from interrupts import Sweep
from served import PATIENCE, assert_serves

from rollout import StateError
from weight_sync import WeightSync
from weight_sync.deadline import spawn

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize(("transport", "stride"), [("ipc", 23), ("nccl", 61)])
def test_the_server_has_whole_weights_or_refuses_and_the_next_push_works(server, saved, transport, stride):
    sweep = Sweep(stride)
    with WeightSync(saved[1].model, server, transport, timeout=PATIENCE) as sync:
        while True:
            reached, _kept = sweep.interrupt(lambda: sync.push(1))
            spawn(server.flush_cache).result(PATIENCE)  # which waits for an update that was left open
            if server.stats()["state"] == "ready":
                assert_serves(server, saved[server.weight_version].model)
            else:
                with pytest.raises(StateError, match="half written"):
                    server.rollout([[1]])
            sync.push(1)
            assert_serves(server, saved[1].model)
            server.update_weights_from_disk(saved[0].folder, weight_version=0)
            if not reached:
                break
    assert sweep.step > 500
