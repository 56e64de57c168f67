"""Compiles, for an H100 and without one, every kernel that an engine's start launches. Run by test_hopper_build."""

import contextlib
import json
from unittest import mock

import torch
import triton
from support import tiny_model
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rollout import RolloutEngine
from rollout.kernels.attention import Scoring

built = {}
launch = JITFunction.run


def compile_only(kernel, *arguments, grid, warmup, **options):
    if "OVERLAP" in options:
        options.update(OVERLAP=True, launch_pdl=True)
    # The launcher would refuse it, though the compiler does not.
    given = {**dict(zip(kernel.arg_names, arguments, strict=False)), **options}
    assert not [p.name for p in kernel.params if p.annotation_type and given[p.name] is None]
    binary = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    built[binary.hash] = {"name": binary.name, "shared": binary.metadata.shared, "ptx": binary.asm["ptx"]}


driver = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
driver.get_current_device.return_value = 0
triton.runtime.driver.set_active(driver)

with (
    mock.patch.object(JITFunction, "run", compile_only),
    mock.patch("rollout.attention.triton.INTERPRETED", True),
    mock.patch("torch.cuda.stream", contextlib.nullcontext),
):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    for family, shape in (("qwen3_moe", experts), ("llama", {})):  # with a norm on each head, and without
        model = tiny_model(family, hidden_size=128, head_dim=128, num_hidden_layers=1, attention_bias=True, **shape)
        options = {"dtype": "bfloat16", "attention_backend": "triton", "page_size": 64, "max_running_requests": 512}
        with RolloutEngine(model, device="cpu", enable_lora=not shape, **options) as engine, torch.inference_mode():
            engine._loop.replicas[0].runner._stream = mock.Mock()  # without a stream there is no warm-up
            engine._loop.replicas[0].runner.warm_up()
    fixed = {
        **options,
        "deterministic": True,
        "speculation": "on",
        "max_running_requests": 32,
        "chunked_prefill_size": 32,
    }
    with RolloutEngine(model, device="cpu", **fixed) as engine, torch.inference_mode():
        runner = engine._loop.replicas[0].runner
        runner._stream = mock.Mock()
        runner.warm_up()
        runner._kernels.sampler.score(torch.zeros(1, 320), torch.zeros(1), 1.0, torch.zeros(1, 5))
    # Attention with a soft cap and sinks, which only the generic path uses.
    with RolloutEngine(model, device="cpu", **options) as engine, torch.inference_mode():
        runner = engine._loop.replicas[0].runner
        attention, qkv = runner._attention, torch.zeros(1, 8, 128, dtype=torch.bfloat16)
        runner.wake()
        runner._stage(runner._idle_plan(1), 1)
        attention.begin(runner._tokens)
        attention.attend(0, qkv, qkv, Scoring(0.1, 30.0, qkv[0, 0]))
print(json.dumps(list(built.values())))
