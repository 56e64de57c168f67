"""TRL's AsyncGRPOTrainer. It asks for its GPU's name and downloads an attention kernel, so here it is given both."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from async_training import Recording, high_ids
from datasets import Dataset
from tiny_tokenizers import byte_level
from training import PROMPTS, arguments, logged, policy
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

from integrations.trl import use_rollout


def varlen_attention(query, keys, values, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    for asked, seen in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (x.transpose(0, 1) for x in (query[slice(*asked)], keys[slice(*seen)], values[slice(*seen)]))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        parts.append(attended.transpose(0, 1))
    return torch.cat(parts)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    kernels = SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer._flash_attn", lambda _: kernels)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer.get_peak_flops_per_device", lambda *_: None)


def trainer_for(tmp_path, kind=AsyncGRPOTrainer, **changes):
    sizes = {"num_generations": 4, "max_completion_length": 24, "token_budget": 256, "max_concurrent_rollouts": 8}
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS]})
    config = arguments(tmp_path, AsyncGRPOConfig, **{**sizes, **changes})
    return kind(policy(), high_ids, config, data, byte_level())


def test_it_trains_on_a_server_of_its_own_while_weights_arrive(tmp_path):
    kind = type("Trainer", (AsyncGRPOTrainer,), {"loop_cls": Recording})
    trainer = trainer_for(tmp_path, kind, max_steps=6, temperature=0.8, top_k=30, score_centering=True)
    rollouts = use_rollout(trainer, max_running_requests=8)
    trainer.train()
    gaps = logged(trainer, "sampling/sampling_logp_difference/mean")
    assert gaps[0] < 1e-4 < max(gaps), "the first step is on-policy, and later ones are behind"
    assert min(logged(trainer, "grad_norm")) > 0
    turns = [[*map(int, line.split())] for line in (tmp_path / "versions").read_text().splitlines()]
    assert all(versions == sorted(versions) for versions in turns)
    assert turns[0][0] == 1
    assert turns[-1][-1] > 2
    assert rollouts.engine is None


def test_without_vllm_and_without_us_it_says_so_when_training_starts(tmp_path):
    with pytest.raises(ImportError, match="use_rollout"):
        trainer_for(tmp_path).train()


def test_what_it_cannot_do_is_refused(tmp_path, make_engine):
    for engine, options, cause in [
        (make_engine(policy()), {}, "another process"),
        ("http://127.0.0.1:1", {"tp_size": 2}, "tp_size is a flag"),
        (None, {"packed": True}, "packed=True"),
    ]:
        with pytest.raises(ValueError, match=cause):
            use_rollout(trainer_for(tmp_path), engine, **options)
