"""The real training frameworks, on CPU ranks. Each function wraps a model and gives it an optimizer."""

import logging
from functools import partial

import peft
import torch
import torch.distributed as dist
from support import random_prompts, tiny_model
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

ODD = {"vocab_size": 321, "hidden_size": 63, "intermediate_size": 97}  # which two ranks cannot split evenly


class Trainer:
    def __init__(self, model, learn, sharded):
        self.model, self.learn, self.sharded = model, learn, sharded
        self._parameters = list(model.parameters())  # FSDP 2 shows gathered copies after a forward

    def step(self, seed=0):
        ids = torch.tensor(random_prompts(12, seed=2 * seed + dist.get_rank()))
        self.model.train()
        self.learn(self.model(ids, labels=ids).loss)
        self.model.eval()

    def parts(self):
        """The memory that this rank's optimizer writes, or would."""
        return [_part(parameter).detach() for parameter in self._parameters]


def _part(parameter):
    for name in ("ds_tensor", "_local_tensor", "_local_shard"):
        if hasattr(parameter, name):
            return getattr(parameter, name)
    return parameter


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, nn.Linear(model.config.vocab_size, 1)

    def forward(self, ids, labels=None):
        output = self.pretrained_model(ids, labels=labels)
        if labels is not None:
            output.loss = output.loss + self.v_head(output.logits).square().mean()
        return output


def adapted(model, **options):
    torch.manual_seed(0)
    defaults = {"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).eval()


def tied(**sizes):
    return tiny_model(seed=2, tie_word_embeddings=True, **sizes)


def _adam(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)


def plain(model, sharded=False):
    optimizer = _adam(model)

    def learn(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(model, learn, sharded)


def ddp(model):
    return plain(nn.parallel.DistributedDataParallel(model))


def compiled(model):
    """Only a part, because tracing the whole takes ten seconds."""
    layer = model.model.layers[0]
    layer.mlp = torch.compile(layer.mlp, backend="eager")
    return fsdp2(model)


def accelerated(model):
    from accelerate import Accelerator

    prepared = Accelerator(cpu=True).prepare(model)
    assert isinstance(prepared, nn.parallel.DistributedDataParallel)
    return plain(prepared)


def fsdp2(model, units=(Qwen3DecoderLayer,), **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in reversed([*model.modules()]):
        if isinstance(module, units) or module is model:
            fsdp.fully_shard(module, mesh=mesh, **options)
    return plain(model, sharded=True)


def fsdp2_by_adapter(model):
    """Both the LoRA layers and their matrices are units."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            fsdp.fully_shard(module, mesh=mesh)
    return fsdp2(model, (Qwen3DecoderLayer, peft.tuners.lora.Linear))


def fsdp1(model, **options):
    defaults = {"auto_wrap_policy": ModuleWrapPolicy([Qwen3DecoderLayer]), "use_orig_params": True}
    return plain(fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **defaults | options), True)


def fsdp1_flat(model):
    """A flat parameter is trained whole or not at all, so adapters need PEFT's policy."""
    policy = (
        {"auto_wrap_policy": peft.utils.other.fsdp_auto_wrap_policy(model)} if hasattr(model, "peft_config") else {}
    )
    return fsdp1(model, use_orig_params=False, **policy)


def _deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional extension, a minute to compile
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo")
    return deepspeed


def _zero_config(stage, **config):
    small = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    # Norms stay gathered and matrices do not, as in a model of real size.
    third = {"stage3_param_persistence_threshold": 100, "stage3_prefetch_bucket_size": 10_000}
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, **small, **third}, **config}


def zero(stage, model, **config):
    engine, *_ = _deepspeed().initialize(model=model, optimizer=_adam(model), config=_zero_config(stage, **config))

    def learn(loss):
        engine.backward(loss)
        engine.step()

    return Trainer(engine, learn, stage == 3)


zero1, zero2, zero3 = (partial(zero, stage) for stage in (1, 2, 3))


def born_sharded(folder):
    """As transformers loads a model for ZeRO-3: inside `zero.Init`."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    _deepspeed()
    _kept_alive = HfDeepSpeedConfig(_zero_config(3))
    try:
        model = AutoModelForCausalLM.from_pretrained(folder)
    finally:
        unset_hf_deepspeed_config()
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return model
