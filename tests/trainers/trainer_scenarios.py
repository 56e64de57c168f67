"""What two ranks do under `accelerate launch`. Starting them is slow, so one pair runs every scenario.

On a GPU, both ranks use the first card.
"""

import gc
import os
import runpy
import sys
import threading
import warnings
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import tool_use
import torch
import torch.distributed as dist
import vision_models as vision
import zoo
from accelerate import DistributedType, PartialState
from peft import LoraConfig
from support import assert_matches, random_prompts
from torch.distributed.device_mesh import init_device_mesh
from training import PROMPTS, Reinforce, arguments, logged, policy
from transformers import Trainer
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config
from trl import GRPOTrainer, RLOOTrainer
from trl_training import assert_on_policy, trainer_for
from two_ranks import record

import rollout
from integrations.hf_trainer import DriftWarning, RolloutCallback
from integrations.trl import use_rollout
from rollout import RolloutClient, RolloutEngine

ON_GPU = torch.cuda.is_available()
EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"max_running_requests": 8}
HOSTED = ["gpt2", "qwen2_5_vl", "idefics3"]


class Given(NamedTuple):
    framework: str
    url: str
    checkpoint: str
    folder: str

    @property
    def settings(self):
        """Under ZeRO-3, norms stay gathered and matrices do not, as in a model of real size."""
        sizes = {"stage3_param_persistence_threshold": 100, "stage3_prefetch_bucket_size": 10_000}
        batches = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        zero = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 50_000, **sizes}, **batches}
        return {"use_cpu": not ON_GPU, "deepspeed": zero if self.framework == "zero3" else None}


def everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_spread(trainer, framework):
    assert trainer.args.world_size == trainer.accelerator.num_processes == 2
    if framework == "ddp":
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        return
    for parameter in trainer.model.get_decoder().layers.parameters():
        if framework == "zero3":
            assert parameter.ds_tensor.numel() == parameter.ds_numel / 2
        else:
            assert parameter.to_local().numel() == parameter.numel() / 2


def grpo(given, kind=GRPOTrainer, remote=False, lora=False, **changes):
    """The one group of a step straddles the ranks, so only their seeds can make their samples differ."""
    extras = {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)} if lora else {}
    settings = {"per_device_train_batch_size": 4, "num_generations": 8, **given.settings, **changes}
    trainer = trainer_for(given.folder, kind, given.checkpoint, extras=extras, **settings)
    use_rollout(trainer, given.url) if remote else use_rollout(trainer, **SMALL)
    trainer.train()
    assert_spread(trainer, given.framework)
    assert_on_policy(trainer)
    samples = [tuple(ids) for drawn in everywhere(trainer.drawn) for batch in drawn for ids in batch]
    assert len(set(samples)) == len(samples) == 24
    if remote:
        with RolloutClient(given.url) as client:
            assert_matches(trainer.model.eval(), client.rollout(random_prompts(5), max_new_tokens=4))


def merged(given):
    """One rank merges its micro-batches and the other does not. Their steps are those of TRL's own pass."""
    weights = []
    for packed in (False, True):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 2}
        trainer = trainer_for(
            given.folder, model=given.checkpoint, optim="sgd", learning_rate=0.05, **sizes, **given.settings
        )
        use_rollout(trainer, packed=packed, **SMALL)
        with (
            mock.patch("integrations.trl.merging._SHARE", 9 * dist.get_rank()),
            mock.patch("rollout.token_logprobs", wraps=rollout.token_logprobs) as passes,
        ):
            trainer.train()
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach())
    unmerged, fewer = everywhere(passes.call_count)
    assert fewer <= unmerged - 4
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def tools(given, **changes):
    """Rank 1's tool result never fits, so it has one turn a step while rank 0 has several."""
    extras = tool_use.parts("b c" if dist.get_rank() == 0 else "b " * 99)
    settings = {"max_completion_length": 40, "max_steps": 2, **given.settings, **changes}
    trainer = trainer_for(given.folder, model=tool_use.policy(), prompts=tool_use.CHATS, extras=extras, **settings)
    callback = use_rollout(trainer, **SMALL)
    with mock.patch.object(callback, "rollout", wraps=callback.rollout) as turns:
        trainer.train()
    assert_spread(trainer, given.framework)
    assert_on_policy(trainer, steps=2)
    many, few = everywhere(turns.call_count)
    assert many > few == 2


def callback(given, prompts, remote=False):
    """A loss of its own, and evaluations during the run and after it."""
    seen = []
    evaluation = {
        "eval_prompts": prompts,
        "eval_sampling": {"n": 2, "max_new_tokens": 4, "ignore_eos": True},
        "eval_metric": lambda *pair: seen.append(pair) or len(pair[1]),
    }
    own = RolloutCallback(given.url, **evaluation) if remote else RolloutCallback(**evaluation, **SMALL)
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "prediction_loss_only": True}
    args = arguments(given.folder, eval_strategy="steps", eval_steps=2, **settings, **given.settings)
    trainer = Reinforce(policy(), args, own)
    trainer.train()
    assert_spread(trainer, given.framework)
    assert_on_policy(trainer)
    assert trainer.evaluate()["eval_rollout/metric"] == 2 * len(prompts)
    assert max(trainer.gaps) < 1e-4
    assert len(seen) == len(logged(trainer, "eval_rollout/metric")) > 1
    assert everywhere(seen) == [seen, seen]
    assert seen[0][0] == [prompt for prompt in prompts for _ in range(2)]
    if len(prompts) > 1:  # which are one text, on both ranks
        assert all(len(set(texts)) == len(texts) for _, texts in seen)
    first, second = everywhere({seed for batch in trainer.batches for seed in batch.seeds})
    assert not first & second


def hosted(given, family):
    """These engines build transformers' modules, which under ZeRO-3 want to be born sharded."""
    if family in vision.FAMILIES:
        whole, processor = vision.tiny_vision_model(family), vision.tiny_processor(family)
        text, images = f"w5 {vision.placeholder(family)} w6", [vision.picture(32, 32)]
    else:
        whole, processor = zoo.build(family), None
    folder = Path(given.folder, family)
    whole.save_pretrained(folder)
    dist.barrier()
    _kept_alive = arguments(given.folder, **given.settings)
    assert is_deepspeed_zero3_enabled()
    sharded = type(whole).from_pretrained(folder)
    assert all(hasattr(parameter, "ds_id") for parameter in sharded.parameters())
    with RolloutEngine(sharded, processor, **SMALL) as engine:
        if processor is None:
            assert_matches(whole, engine.rollout(random_prompts(20), max_new_tokens=4))
        else:
            batch = engine.rollout([text], image_data=[images], max_new_tokens=4, **vision.never_drawn(whole))
            _, expected = vision.reference(whole, processor, text, images, batch.completion_ids[0])
            assert batch.logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)
    assert is_deepspeed_zero3_enabled()


def example(given):
    with mock.patch.object(sys, "argv", ["example", "--model", given.checkpoint, "--steps", "2"]):
        warnings.simplefilter("ignore" if ON_GPU else "error", DriftWarning)  # this model is touchy in bfloat16
        trainer = runpy.run_path(str(EXAMPLES / "deepspeed_grpo.py"))["trainer"]
    assert_spread(trainer, given.framework)
    limit = 0.5 if trainer.args.bf16 else 1e-4
    assert [gap < limit for gap in logged(trainer, "rollout/logprob_gap_max")] == [True] * 2


SCENARIOS = {
    "ddp, grpo": grpo,
    "ddp, grpo with a server": partial(grpo, remote=True),
    "ddp, grpo with merged passes": merged,
    "ddp, callback": partial(callback, prompts=PROMPTS[:1] * 3),
    "ddp, callback with a server and one prompt": partial(callback, prompts=PROMPTS[:1], remote=True),
    "fsdp2, grpo": grpo,
    "fsdp2, grpo with lora": partial(grpo, lora=True),
    "fsdp2, callback with one prompt": partial(callback, prompts=PROMPTS[:1]),
    "fsdp2, tools without the correction": partial(tools, vllm_importance_sampling_correction=False),
    "fsdp2, example": example,
    "zero3, grpo": grpo,
    "zero3, grpo with lora": partial(grpo, lora=True, beta=0.01),
    "zero3, rloo": partial(grpo, kind=RLOOTrainer),
    "zero3, callback with one prompt": partial(callback, prompts=PROMPTS[:1]),
    "zero3, tools": tools,
    "zero3, example": example,
    **{f"zero3, {family}": partial(hosted, family=family) for family in HOSTED},
}


def choose(framework, stack):
    """The launcher chooses one framework through the environment, and the scenarios need each in turn."""
    chosen = {"ACCELERATE_USE_DEEPSPEED": framework == "zero3", "ACCELERATE_USE_FSDP": framework == "fsdp2"}
    stack.enter_context(mock.patch.dict(os.environ, {name: str(value).lower() for name, value in chosen.items()}))
    stack.callback(unset_hf_deepspeed_config)
    if framework == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional extension, a minute to compile
        os.environ["ACCELERATE_CONFIG_DS_FIELDS"] = ""  # or accelerate refuses a scenario's own settings
    if framework == "fsdp2" and not ON_GPU:
        # accelerate shards only on what it takes for GPUs. FSDP itself works on a CPU mesh.
        os.environ |= {"FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
        create, shard = Trainer.create_accelerator_and_postprocess, torch.distributed.fsdp.fully_shard
        mesh = init_device_mesh("cpu", (2,))

        def as_on_gpus(trainer):
            PartialState().distributed_type = DistributedType.MULTI_GPU
            create(trainer)

        def on_the_cpu(module, **options):
            return shard(module, **{**options, "mesh": mesh})

        stack.enter_context(mock.patch.object(Trainer, "create_accelerator_and_postprocess", as_on_gpus))
        stack.enter_context(mock.patch("torch.distributed.fsdp.fully_shard", on_the_cpu))


def main(url, checkpoint, folder, *names):
    if ON_GPU:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines
        os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if ON_GPU else "gloo", timeout=timedelta(seconds=180 if ON_GPU else 60))
    gc.freeze()  # the trainers collect often, and the imports have left much to go through

    def run(name):
        framework = name.partition(",")[0]
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.simplefilter("error", DriftWarning)
            choose(framework, stack)
            SCENARIOS[name](Given(framework, url, checkpoint, folder))
        assert "rollout-loop" not in [thread.name for thread in threading.enumerate()]

    record(folder, names, run)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
