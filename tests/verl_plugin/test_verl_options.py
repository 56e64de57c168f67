import asyncio
import re

import pytest
from local_trainer import configure
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import get_rollout_replica_class

from integrations.verl.options import check

REFUSED = [
    "rollout.data_parallel_size=2",
    "rollout.pipeline_model_parallel_size=2",
    "rollout.full_determinism=True",
    "rollout.over_sample_rate=0.1",
    "rollout.scheduling_policy=priority",
    "rollout.logprobs_mode=raw_logits",
    "rollout.quantization=torchao",
    "rollout.enable_rollout_routing_replay=True",
    "rollout.prometheus.enable=True",
    "rollout.profiler.enable=True",
    "rollout.checkpoint_engine.backend=nccl",
    "+rollout.repetition_penalty=1.1",
    "+rollout.engine_kwargs.vllm.seed=1",
    "+rollout.engine_kwargs.rollout.dp_size=2",
]


def test_every_option_that_would_be_ignored_is_named():
    check(omega_conf_to_dataclass(configure().actor_rollout_ref.rollout))
    config = configure(*REFUSED, "model.mtp.enable=True", "actor.fsdp_config.qat.enable=True")
    with pytest.raises(ValueError, match="does not support") as refusal:
        check(omega_conf_to_dataclass(config.actor_rollout_ref.rollout))
    expected = {each.lstrip("+").partition("=")[0] for each in REFUSED} | {"rollout.mtp.enable", "rollout.qat.enable"}
    assert set(re.findall(r"actor_rollout_ref\.([\w.]+)", str(refusal.value))) == expected


def test_options_reach_the_engine(make_trainer):
    stats = make_trainer(
        "rollout.dtype=bfloat16", "rollout.max_model_len=96", "+rollout.engine_kwargs.rollout.deterministic=True"
    ).engine.stats()
    expected = {"dtype": "bfloat16", "context_length": 96, "deterministic": True}
    assert {name: stats[name] for name in expected} == expected
    with pytest.raises(ValueError, match="page_sizes"):
        make_trainer("+rollout.engine_kwargs.rollout.page_sizes=8")
    with pytest.raises(ValueError, match="over_sample_rate"):
        make_trainer("rollout.over_sample_rate=0.1")


@pytest.mark.parametrize(
    ("role", "name"),
    [({}, "standalone"), ({"is_reward_model": True}, "reward"), ({"is_teacher_model": True}, "teacher")],
)
def test_an_engine_outside_the_actors_workers_is_refused(role, name):
    config = configure().actor_rollout_ref
    replica = get_rollout_replica_class("rollout")(0, config.rollout, config.model, **role)
    with pytest.raises(ValueError, match=name):
        asyncio.run(replica.init_colocated(None) if role else replica.init_standalone())
