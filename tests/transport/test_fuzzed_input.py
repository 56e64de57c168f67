"""Whatever a payload or a manifest holds, it is read or refused: no other error, no hang, no great allocation.

For a longer run: FUZZ_ROUNDS=200000 pytest tests/transport/test_fuzzed_input.py
"""

import copy
import io
import json
import math
import os
import pickle
import random
import struct
import time
import tracemalloc

import pytest
import torch
from torch.multiprocessing import reductions
from torch_sender import LocalSerializedTensor, encode, flatten, sglang_names

from weight_sync.manifest import Manifest
from weight_sync.sglang import payloads, pickles, storages
from weight_sync.sglang.payloads import read_payload
from weight_sync.transport import staging

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1500"))
CPU, FILE, HEADER = torch.device("cpu"), "torch_1_2_3", 64
VALUES = torch.arange(24.0)


@pytest.fixture(autouse=True)
def own_memory(tmp_path, monkeypatch):
    """Whatever name a mutation makes, it is looked for in a folder of the test's."""
    monkeypatch.setattr(staging, "SHARED_FOLDER", tmp_path)
    (tmp_path / FILE).write_bytes(struct.pack("i", 1 << 30).ljust(HEADER, b"\0") + VALUES.numpy().tobytes())


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """Stands in for torch's two calls, as strict about types as they are, and lists what they were given."""
    calls = []

    def open_handle(*args):
        assert [*map(type, args[1:])] == [bytes, int, int, bytes, int, bytes, bool]
        calls.append(("open", args[1]))
        if args[2] > VALUES.nbytes:
            raise RuntimeError
        return VALUES.view(torch.uint8)[: args[2]].clone().untyped_storage()

    def release(file, index):
        assert (type(file), type(index)) == (bytes, int)
        calls.append(("release", index))

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared_cuda", open_handle)
    monkeypatch.setattr(torch.UntypedStorage, "_release_ipc_counter_cuda", release)
    monkeypatch.setattr(storages, "check_cuda_extent", lambda *_: None)
    monkeypatch.setattr(staging, "gpu_name", lambda _: "ours")
    return calls


class Call:
    """Pickled as a call of the function."""

    def __init__(self, function, *args):
        self.function, self.args = function, list(args)

    def __reduce__(self):
        return self.function, tuple(self.args)

    def __deepcopy__(self, memo):
        """Or the copy would make the call."""
        return Call(self.function, *copy.deepcopy(self.args, memo))


def shared_tensor():
    file = Call(reductions.rebuild_storage_filename, torch.UntypedStorage, b"", f"/{FILE}".encode(), VALUES.nbytes)
    storage = Call(reductions.rebuild_typed_storage, file, torch.float32)
    return Call(reductions.rebuild_tensor, torch.Tensor, storage, [0, torch.Size([4, 6]), (6, 1), False])


def cuda_tensor(handle=b"\2c" + bytes(64), gpu=0, counter=5):
    return Call(
        reductions.rebuild_cuda_tensor,
        torch.Tensor,
        torch.Size([4, 6]),
        (6, 1),
        0,
        torch.storage.TypedStorage,
        torch.float32,
        gpu,
        handle,
        VALUES.nbytes,
        512,
        False,
        f"/{FILE}".encode(),
        counter,
        bytes(64),
        True,
    )


def segments(size, count):
    """torch's handle to an expandable segment: version, kind, pid, the pieces' size and number, a descriptor each."""
    return b"\2e" + struct.pack("=i4xQQ", 1, size, count) + bytes(4 * count)


def saved_tensor():
    _, (data,) = VALUES._typed_storage().__reduce__()
    return Call(
        torch._utils._rebuild_tensor_v2, Call(torch.storage._load_from_bytes, data), 0, (4, 6), (6, 1), False, {}
    )


def examples():
    """Structures that pickle to good payloads, each with its load_format."""
    bucket = flatten([("a", VALUES[:12].view(3, 4)), ("b", VALUES[12:].bfloat16())])
    bucket["flattened_tensor"] = shared_tensor()
    bucket["flattened_tensor"].args[1].args[1] = torch.uint8
    bucket["flattened_tensor"].args[2] = [0, (VALUES.nbytes,), (1,), False]
    tensors = [shared_tensor(), cuda_tensor(), cuda_tensor(segments(2 << 20, 1)), saved_tensor()]
    wrapped = [["w", LocalSerializedTensor([pickle.dumps(tensor)])] for tensor in tensors]
    return [(bucket, "flattened_bucket"), (wrapped, None), *(([["t", tensor]], None) for tensor in tensors)]


def dumps(value):
    with sglang_names():
        return pickle.dumps(value)


def read(data, load_format=None):
    return read_payload([encode(data)], load_format, CPU)


def survives(data, load_format):
    """Whether it was accepted. What is accepted is read through, which would crash beyond its memory."""
    try:
        bucket = read(data, load_format)
    except (ValueError, ConnectionError) as error:
        message = str(error)
    else:
        assert all(isinstance(name, str) and tensor.clone().nbytes <= 1024 for name, tensor in bucket)
        return True
    assert len(message) < 600
    return False


def mutate_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1)
        new = chance.choice([b"", chance.randbytes(1), chance.randbytes(1), b"\xff" * 8, data[other : other + 20]])
        data[at : at + chance.choice([0, 1, 1, 1, 8])] = new
    return bytes(data)


def places(value, seen):
    """Every (container, key) beneath a value."""
    inner = value.args if isinstance(value, Call) else value
    inner = vars(inner) if type(inner).__module__.startswith("sglang") else inner
    if isinstance(inner, list | dict) and not any(inner is other for other in seen):
        seen.append(inner)
        for key in list(inner) if isinstance(inner, dict) else range(len(inner)):
            yield inner, key
            yield from places(inner[key], seen)


def mutate_structure(value, chance, odd_values):
    value = copy.deepcopy(value)
    for _ in range(chance.choice([1, 1, 2, 3])):
        if found := list(places(value, [])):
            (container, key), (other, other_key) = chance.choice(found), chance.choice(found)
            if (draw := chance.random()) < 0.1:
                del container[key]
            else:
                container[key] = copy.deepcopy(other[other_key] if draw < 0.3 else chance.choice(odd_values))
    return value


NUMBERS = [0, 1, -1, 2, 3, 24, 95, 97, 1 << 31, (1 << 48) - 1, 1 << 63, -(1 << 63), 10**400]
PLAIN = [None, True, False, 0.5, -1.0, math.nan, math.inf, "", "x" * 5000, "\ud800", [], {}, [[]], [1] * 9, *NUMBERS]
CYCLE = []
CYCLE.append(CYCLE)
ODD = [
    *PLAIN,
    CYCLE,
    b"",
    b"\x80\x04.",
    b"/../" + FILE.encode(),
    b"/torch_9_9_9",
    (),
    (1,) * 9,
    torch.uint8,
    torch.int64,
    torch.bool,
    torch.float8_e4m3fn,
    torch.complex64,
    torch.qint8,
    torch.Tensor,
    torch.Size([]),
    *((a, b) for a in NUMBERS for b in (0, 1, 6, 1 << 47)),
]


def test_the_examples_are_good():
    for value, load_format in examples():
        for name, tensor in read(dumps(value), load_format):
            assert name == "b" or torch.equal(tensor.flatten(), VALUES[: tensor.numel()])


def test_mutated_bytes():
    chance, good = random.Random(0), [(dumps(value), load_format) for value, load_format in examples()]
    draws = (chance.choice(good) for _ in range(ROUNDS))
    assert {survives(mutate_bytes(data, chance), load_format) for data, load_format in draws} == {True, False}


def test_mutated_structures():
    chance, good = random.Random(0), examples()
    draws = (chance.choice(good) for _ in range(ROUNDS))
    assert {survives(dumps(mutate_structure(value, chance, ODD)), form) for value, form in draws} == {True, False}


def test_mutated_manifests():
    chance, accepted = random.Random(0), set()
    manifest = Manifest({"a": (2, 3), "b": ()}, True, False, {"a": 0.5}, {"model_type": "qwen3"}, "new", "old")
    good = json.loads(json.dumps(manifest.to_json()))
    assert Manifest.from_json(good) == manifest
    for count in range(ROUNDS):
        try:
            text = json.dumps(mutate_structure(good, chance, PLAIN)).encode()
            read_back = Manifest.from_json(json.loads(mutate_bytes(text, chance) if count % 4 == 0 else text))
        except ValueError as error:
            accepted.add(len(str(error)) > 600 and "a long message")
            continue
        accepted.add(True)
        for shape in read_back.shapes.values():
            torch.empty(shape, device="meta")
        assert all(0 <= size < math.inf for size in read_back.magnitudes.values())
    assert accepted == {True, False}


def many_names_for_one_storage():
    data = saved_tensor().args[0].args[0] + bytes(1 << 20)
    tensors = [saved_tensor() for _ in range(300)]
    for tensor in tensors:
        tensor.args[0].args[0] = data
    return dumps([(str(index), tensor) for index, tensor in enumerate(tensors)])


def doubling():
    value = []
    for _ in range(200):
        value = [value, value]
    return dumps([("t", Call(reductions.rebuild_tensor, value, value, (value, value, value, value)))])


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"\x80\x04\x8e" + struct.pack("Q", 1 << 40) + b".",  # states a terabyte of bytes
        lambda: b"\x80\x04]r\xff\xff\xff\x7f.",  # a place far out in the memo
        lambda: b"\x80\x04)" + b"\x85" * 30000 + b".",  # tuples in tuples
        lambda: dumps([CYCLE]),
        doubling,
        many_names_for_one_storage,
    ],
)
def test_a_small_payload_costs_little(make):
    data, start = make(), time.process_time()
    tracemalloc.start()
    try:
        survives(data, None)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 5


def test_nested_pickles_share_one_allowance(monkeypatch):
    decoder, data = pickles.Decoder(payloads._ALLOWED), pickle.dumps([None] * 60)
    monkeypatch.setattr(pickles, "_MOST_OPCODES", 100)
    decoder.read(io.BytesIO(data))
    with pytest.raises(ValueError, match="too long"):
        decoder.read(io.BytesIO(data))


def test_a_negated_view_is_not_read_as_its_memory():
    with pytest.raises(ValueError, match="not a plain one"):
        read(pickle.dumps([("t", torch._neg_view(VALUES))]))


@pytest.mark.parametrize("handle", [bytes(64), b"\2c" + bytes(64), segments(2 << 20, 1), segments(20 << 20, 60)])
def test_each_kind_of_cuda_handle_reaches_torch(gpu, handle):
    assert len(read(dumps([("t", cuda_tensor(handle, gpu="ours"))]))) == 1
    assert gpu == [("open", handle)]


@pytest.mark.parametrize(
    "bad",
    [{"handle": bytes(63)}, {"handle": segments(512, 1)}, {"handle": segments(2 << 20, 2)[:-1]}, {"gpu": "another"}],
)
def test_cuda_handles_that_are_not_opened_are_given_back(gpu, bad):
    tensors = [cuda_tensor(counter=1), cuda_tensor(counter=2, **bad), cuda_tensor(counter=3)]
    with pytest.raises(ValueError, match="second"):
        read(dumps([*zip(["first", "second", "third"], tensors, strict=True)]))
    assert [call[0] for call in gpu[:1]] + gpu[1:] == ["open", ("release", 2), ("release", 3)]
