import os

import pytest
import torch.distributed as dist

from weight_sync.transport import nccl


@pytest.mark.parametrize("key", ["0", "weights/nccl_storekey_0"], ids=["up to torch 2.14", "from 2.15"])
def test_a_senders_unique_id_is_found_under_either_key(key):
    store = dist.HashStore()
    assert not nccl.adopt_unique_id(store, "weights")
    store.set(key, "id")
    assert nccl.adopt_unique_id(store, "weights")
    assert store.multi_get(["0", "weights/nccl_storekey_0"]) == [b"id", b"id"]


def test_graph_registration_is_off_for_a_capture_alone(monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    with nccl.without_graph_registration():
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
    assert "NCCL_GRAPH_REGISTER" not in os.environ
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "1")
    with pytest.raises(ValueError, match="NCCL_GRAPH_REGISTER"), nccl.without_graph_registration():
        pass
