"""What a server serves, and what it and this process hold."""

import os
from pathlib import Path

import pytest
from support import assert_matches, random_prompts

from rollout.errors import StateError

PROMPT = random_prompts(40)[0]  # two full pages, so that serving it warms the prefix cache
NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"
PATIENCE = 60  # seconds; reached only by a test that fails


def assert_serves(receiver, model, version=None):
    batch = receiver.rollout([PROMPT], max_new_tokens=3, seed=0)
    assert_matches(model, batch)
    assert batch.weight_versions == [[receiver.weight_version if version is None else version] * 3]


def assert_refuses(receiver):
    with pytest.raises(StateError, match="half written"):
        receiver.rollout([PROMPT], max_new_tokens=1)


def halves(model):
    pairs = list(model.state_dict().items())
    return dict(pairs[::2]), dict(pairs[1::2])


def process_of(client):
    return client._backend.children[0].process


def mapped_files(pid, prefix):
    """The files of shared memory that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return sorted(line.split()[5] for line in lines if f"/dev/shm/{prefix}" in line)


def own_torch_files():
    return set(Path("/dev/shm").glob(f"torch_{os.getpid()}_*"))
