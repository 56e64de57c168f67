"""/update_weights_from_tensor, from a sender that has only torch."""

import copy
import pickle
from multiprocessing import resource_sharer

import pytest
import torch
from served import NORM, QUERY, assert_serves, mapped_files, own_torch_files, process_of
from torch_sender import FORMS, LocalSerializedTensor, RefusedError, dumps, encode, flatten


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    """The sender's files go with its tensors, and the server has let go of them by the time it replies."""
    before = own_torch_files()
    yield
    assert mapped_files(process_of(server).pid, "torch_") == []
    assert own_torch_files() <= before


def refusal(call, *args, **fields):
    """The message alone, because a traceback would keep the sender's tensors."""
    try:
        call(*args, **fields)
    except RefusedError as error:
        return str(error)
    pytest.fail("it was not refused")


@pytest.mark.parametrize("form", FORMS)
def test_a_whole_model(server, sender, saved, form):
    assert_serves(server, saved[0].model)
    reply = sender.send_handles(saved[1].model.state_dict(), form, weight_version="7", flush_cache=False)
    assert reply["success"] is True
    assert_serves(server, saved[1].model, version=7)


@pytest.mark.parametrize("dump", [dumps, pickle.dumps])
def test_parameters(server, sender, saved, dump):
    pairs = list(copy.deepcopy(saved[1].model).named_parameters())
    pairs[0][1]._is_hf_initialized = True  # as after from_pretrained; plain pickle then names another function
    sender.send_pickle(dump(pairs))
    assert_serves(server, saved[1].model)


@pytest.mark.parametrize("dump", [dumps, pickle.dumps])
def test_strided_views_of_one_storage(server, sender, saved, dump):
    tensors = saved[1].model.state_dict()
    whole = torch.cat([tensor.t().flatten() for tensor in tensors.values()])
    parts = whole.split([tensor.numel() for tensor in tensors.values()])
    pairs = [(name, part.view(t.t().shape).t()) for (name, t), part in zip(tensors.items(), parts, strict=True)]
    for _ in range(2):  # the second needs the file, of which the first must have taken only its own share
        sender.send_pickle(dump(pairs))
        assert_serves(server, saved[1].model)


def test_each_tensor_in_a_call_of_its_own(server, sender, saved):
    for name, tensor in reversed(saved[1].model.state_dict().items()):
        sender.send_handles({name: tensor}, weight_version="step 3")
    assert_serves(server, saved[1].model, version=1)
    assert server.stats()["weight_label"] == "step 3"


def test_a_flattened_bucket_with_unaligned_offsets(server, sender, saved):
    bucket = flatten([("padding", torch.zeros(3, dtype=torch.uint8)), *saved[1].model.state_dict().items()])
    del bucket["metadata"][0]
    sender.send_pickle(dumps(bucket), load_format="flattened_bucket")
    assert_serves(server, saved[1].model)


@pytest.mark.parametrize("form", ["handles", "flattened"])
def test_an_empty_bucket_changes_nothing(server, sender, saved, form):
    assert sender.send_handles({}, form)["success"] is True
    assert_serves(server, saved[0].model, version=0)


def test_the_descriptor_strategy_is_refused_with_the_cure(server, sender, saved):
    try:
        data = dumps([(NORM, torch.ones(64))], strategy="file_descriptor")
        assert "set_sharing_strategy('file_system')" in refusal(sender.send_pickle, data)
    finally:
        resource_sharer.stop()
    assert_serves(server, saved[0].model, version=0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "tensor"),
    [("model.nrom.weight", torch.ones(64)), (NORM, torch.ones(65)), (NORM, torch.full([64], torch.nan))],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(server, sender, saved, form, name, tensor):
    assert name in refusal(sender.send_handles, {**saved[1].model.state_dict(), name: tensor}, form)
    assert_serves(server, saved[0].model, version=0)


def test_a_refused_payload_gives_back_the_handles_that_were_not_read(server, sender, saved):
    pairs = [(NORM, "no tensor"), (QUERY, torch.ones(64, 64))]
    assert f"{NORM} is not a tensor" in refusal(sender.send_pickle, dumps(pairs))
    for load_format in ("direct", "flattened_bucket"):
        assert "load_format" in refusal(sender.send_pickle, dumps(pairs[1:]), load_format=load_format)
    wrapped = [pairs[0], (QUERY, LocalSerializedTensor([dumps(pairs[1][1])]))]
    assert "not a tensor" in refusal(sender.send_pickle, dumps(wrapped))
    wrapped = [(QUERY, LocalSerializedTensor([dumps(pairs[1][1]), dumps(pairs[1][1])]))]
    assert "tp_size is 1" in refusal(sender.send_pickle, dumps(wrapped))
    assert_serves(server, saved[0].model, version=0)


def test_a_payload_for_two_ranks_is_refused(sender):
    payloads = [encode(pickle.dumps([(NORM, torch.ones(64))]))] * 2
    assert "tp_size is 1" in refusal(sender.post, "update_weights_from_tensor", serialized_named_tensors=payloads)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


class Storage:
    """By value, so that torch itself would unpickle the bytes."""

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


class OnStorage(Storage):
    def __reduce__(self):
        return torch._utils._rebuild_tensor_v2, (Storage(self.data), 0, (64,), (1,), False, {})


@pytest.mark.parametrize(
    "hide",
    [
        lambda touch: touch,
        lambda touch: LocalSerializedTensor([pickle.dumps(touch)]),
        lambda touch: OnStorage(pickle.dumps(touch)),
        lambda touch: LocalSerializedTensor([pickle.dumps(OnStorage(pickle.dumps(touch)))]),
    ],
    ids=["plain", "wrapped", "storage", "wrapped storage"],
)
def test_a_name_outside_the_allow_list_is_refused_and_nothing_runs(server, sender, saved, tmp_path, hide):
    touch = Touch(tmp_path / "ran")
    assert "open', which is not allowed" in refusal(sender.send_pickle, dumps([(NORM, hide(touch))]))
    assert not (tmp_path / "ran").exists()
    assert_serves(server, saved[0].model, version=0)
    pickle.loads(pickle.dumps(touch)).close()
    assert (tmp_path / "ran").exists()
