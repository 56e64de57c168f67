"""A trainer's calls to a launched server, for families that keep more than keys and values."""

import os
from contextlib import nullcontext

import pytest
import serving
from plain_http import PROMPT, Http
from support import assert_matches, random_prompts, reference_logprobs
from torch_sender import TorchSender
from zoo import pair

from weight_sync import WeightSync

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or gloo listens on whatever the host's name resolves to

FAMILIES = ["qwen3_5_text"]  # any of zoo's; each costs the start of a server


@pytest.fixture(scope="module", params=FAMILIES)
def launched(request, tmp_path_factory, pytestconfig):
    checkpoints = [serving.Saved(model, str(tmp_path_factory.mktemp(request.param))) for model in pair(request.param)]
    for model, folder in checkpoints:
        model.save_pretrained(folder)
    options = {"device": pytestconfig.getoption("--device"), "chunked_prefill_size": 32}
    with serving.launch(checkpoints[0].folder, pytest.MonkeyPatch(), **options) as client:
        yield client, *checkpoints


@pytest.fixture
def family(launched):
    """A client whose server has the first checkpoint and has cached the prompt; and both checkpoints."""
    client, old, _ = launched
    serving.reset(client, old)
    assert [cached_tokens(client, old.model) for _ in range(2)] == [0, 32]
    yield launched
    assert client.stats()["pages"]["held"] == 0


def cached_tokens(client, model):
    """Of a group, whose samples are checked."""
    before = client.stats()["cached_tokens"]
    assert_matches(model, client.rollout([PROMPT], n=2, max_new_tokens=4))
    return client.stats()["cached_tokens"] - before


def push(transport):
    def update(client, checkpoint):
        with WeightSync(checkpoint.model, client, transport) as sync:
            sync.push()

    return update


def by_sglangs_group(client, checkpoint):
    sender = TorchSender(client.url)
    with sender.group():
        sender.broadcast(checkpoint.model.state_dict())


UPDATES = {
    "ipc": push("ipc"),
    "broadcast": push("nccl"),
    "tensors": lambda client, new: client.update_weights_from_tensor(new.model.state_dict()),
    "sglang's handles": lambda client, new: TorchSender(client.url).send_handles(new.model.state_dict()),
    "sglang's group": by_sglangs_group,
    "disk": lambda client, new: client.update_weights_from_disk(new.folder),
}


def test_sampling_and_scoring(family):
    client, (model, _), _ = family
    Http(client.url).assert_serves(model)
    batch = client.rollout(random_prompts(1, 16, 70), n=3, max_new_tokens=20, temperature=0.7)
    assert_matches(model, batch, temperature=0.7)
    batch.logprobs = client.logprobs(batch.prompt_ids, batch.completion_ids)
    assert_matches(model, batch)


def test_release_and_resume(family):
    client, old, _ = family
    client.release_memory_occupation()
    assert not any(client.stats()["bytes"].values())
    client.resume_memory_occupation()
    assert [cached_tokens(client, old.model) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("discarded", [False, True], ids=["ready", "discarded"])
@pytest.mark.parametrize("way", UPDATES)
def test_an_update_leaves_nothing_of_the_old_weights(family, way, discarded):
    client, _, new = family
    if discarded:
        client.release_memory_occupation(keep_weights=False)
        client.resume_memory_occupation(["weights"])
    UPDATES[way](client, new)
    client.resume_memory_occupation()
    assert client.weight_version == 1
    assert [cached_tokens(client, new.model) for _ in range(2)] == [0, 32]


@pytest.mark.parametrize("released", [False, True], ids=["ready", "released"])
def test_a_partial_rollout_goes_on_after_a_push(family, released):
    client, old, new = family
    slowly = {"custom_logit_processor": "dawdle", "custom_params": {"seconds": 0.002}}
    first = client.rollout([PROMPT[:9], PROMPT], n=2, max_new_tokens=[20, 70], finish_groups=1, **slowly)
    assert first.aborted_rows == [2, 3]
    assert_matches(old.model, first)
    if released:
        client.release_memory_occupation(keep_weights=False)
    UPDATES["ipc"](client, new)
    with client.awake() if released else nullcontext():
        batch = client.continue_rollout(first)
    assert [len(ids) for ids in batch.completion_ids] == [20, 20, 70, 70]
    for row, (prompt, ids) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
        kept = len(first.completion_ids[row])
        assert kept > 0
        assert batch.weight_versions[row] == [0] * kept + [1] * (len(ids) - kept)
        assert (ids[:kept], batch.logprobs[row][:kept]) == (first.completion_ids[row], first.logprobs[row])
        expected = reference_logprobs(new.model, prompt, ids)[kept:]
        assert batch.logprobs[row][kept:] == pytest.approx(expected.tolist(), abs=1e-4)
