"""Compiles kernels for a GPU that is not there, and prints them. Run by test_gpu_builds, as: CAPABILITY ROOM PART..."""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rollout.kernels import launch_triton

CAPABILITY, ROOM = map(int, sys.argv[1:3])
launch_triton.shared_memory = lambda device: ROOM  # before the kernels' modules import it

from kernel_cases import integers, make_tables  # noqa: E402
from support import tiny_model  # noqa: E402

from rollout import RolloutEngine  # noqa: E402
from rollout.kernels.attention.paged_triton import PagedAttention  # noqa: E402
from rollout.kernels.attention.reference import ScoreMod  # noqa: E402
from rollout.kernels.bitmask import triton as bitmask  # noqa: E402
from rollout.kernels.details.triton import Distributions, summarize  # noqa: E402
from rollout.kernels.elementwise import triton as elementwise  # noqa: E402
from rollout.kernels.embedding.triton import store_kv, window_slots  # noqa: E402
from rollout.kernels.formats import QuantFormat  # noqa: E402
from rollout.kernels.fp8 import triton as fp8  # noqa: E402
from rollout.kernels.fp8.reference import Rows  # noqa: E402
from rollout.kernels.gated_delta.reference import GatedDeltaShape, GatedDeltaWeights, RecurrentState  # noqa: E402
from rollout.kernels.gated_delta.triton import gated_delta  # noqa: E402
from rollout.kernels.gemm import bf16x3_triton  # noqa: E402
from rollout.kernels.gemm import w8a8_triton as w8a8  # noqa: E402
from rollout.kernels.latent import triton as latent  # noqa: E402
from rollout.kernels.layers import triton as layers  # noqa: E402
from rollout.kernels.logprobs import triton as logprobs  # noqa: E402
from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks, LoRAOffsets  # noqa: E402
from rollout.kernels.mamba2.triton import Scan, selective_scan  # noqa: E402
from rollout.kernels.moe import triton as moe  # noqa: E402
from rollout.kernels.operands import Linear, Normed, RMSNorm, RopeArgs, Scratch  # noqa: E402
from rollout.kernels.quantized.triton import dequantize_and_gemm  # noqa: E402
from rollout.kernels.quantized.triton import gemm as quantized_gemm  # noqa: E402
from rollout.kernels.sequences import Sequences  # noqa: E402
from rollout.kernels.short_conv.triton import Conv, short_conv  # noqa: E402
from rollout.kernels.tables import StepTokens  # noqa: E402
from rollout.kernels.tree_attention import triton as tree_attention  # noqa: E402
from rollout.memory import new_region  # noqa: E402

HALF = "bfloat16" if CAPABILITY >= 80 else "float16"
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
OPTIONS = {"device": "cpu", "dtype": HALF, "attention_backend": "triton", "page_size": 64}
# Tokens, outputs, scales of a row, and whether it is gated. The interpreter's 8 SMs get one tile each of the first two.
FP8_GEMMS = [(17, 64, 1, False), (512, 128, 1, False), (4096, 4096, 32, False), (4096, 2048, 1, True)]
built, launch = {}, JITFunction.run


def compile_only(kernel, *arguments, grid, warmup, **options):
    if "USE_PDL" in options and CAPABILITY >= 90:
        options.update(USE_PDL=True, launch_pdl=True)
    # The launcher would refuse it, though the compiler does not.
    given = {**dict(zip(kernel.arg_names, arguments, strict=False)), **options}
    assert not [p.name for p in kernel.params if p.annotation_type and given[p.name] is None]
    assert set(kernel.do_not_specialize) <= set(kernel.arg_names)  # Triton passes over a name that is none
    assert "enable_fp_fusion" in options  # whose default differs between releases of Triton
    binary = launch(kernel, *arguments, grid=grid, warmup=True, **options)
    built[binary.hash] = {
        "name": binary.name,
        "shared": binary.metadata.shared,
        "waits": "griddepcontrol.wait" in binary.asm["ptx"],
        "options": {name: value for name, value in options.items() if isinstance(value, int)},
    }


@contextlib.contextmanager
def runner_of(family, shape, **options):
    model = tiny_model(family, hidden_size=128, head_dim=128, num_hidden_layers=1, attention_bias=True, **shape)
    with RolloutEngine(model, **{**OPTIONS, **options}) as engine, torch.inference_mode():
        runner = engine._backend.loop.replicas[0].runner
        runner._stream = mock.Mock()  # without a stream there is no warm-up
        runner._sampler.warm_up = lambda: None  # `details` builds its kernels
        yield runner


def start(rows, dtype=HALF):
    """What an engine's start launches, with a norm on each head and without."""
    for family, shape in (("qwen3_moe", EXPERTS), ("llama", {})):
        sizes = {"max_running_requests": int(rows), "chunked_prefill_size": 4 * int(rows)}
        with runner_of(family, shape, enable_lora=not shape, dtype=dtype, **sizes) as runner:
            runner.warm_up()


def deterministic(rows, dtype=HALF):
    sizes = {"max_running_requests": int(rows), "chunked_prefill_size": 32}
    with runner_of("llama", {}, deterministic=True, speculation="on", dtype=dtype, **sizes) as runner:
        runner.warm_up()
        runner._kernels.sampling.score(torch.zeros(1, 320), torch.zeros(1), 1.0, torch.zeros(1, 5))


def recurrent(dtype="half", order="any"):
    """At the size of Qwen3.5's heads."""
    dtype, shape = getattr(torch, HALF if dtype == "half" else dtype), GatedDeltaShape(16, 32, 128, 128, 4, False)
    values, ids = torch.zeros(16, 2, 128, dtype=dtype), integers([[0] * 16])
    weights = GatedDeltaWeights(shape, values, values, values, RMSNorm(values, 1e-6))
    plan = Sequences(ids, 64, order == "any", [], ids, 1, order == "fixed")
    gated_delta(values, weights, RecurrentState(values, values.float()), StepTokens(*[ids] * 4), plan, values, values)
    layers.add_branch(values[0], weights.norm, 1.0, values[0], weights.norm, values[0])
    layers.gate_heads(values, values)
    layers.gate_tokens(values[0], values[0], values)


def mamba(dtype="half", order="any"):
    """At the sizes of Nemotron-H and LFM2."""
    dtype, ids = getattr(torch, HALF if dtype == "half" else dtype), integers([[0] * 16])
    x, tokens = torch.zeros(16, 6144, dtype=dtype), StepTokens(*[ids] * 4)
    plan = Sequences(ids, 64, order == "any", [], ids, 1, order == "fixed")
    for conv in (Conv(x.view(6144, 4, 4), x, gated=False), Conv(x.view(2048, 16, 3), None, gated=True)):
        short_conv(x, conv, x, tokens, plan, x)
    selective_scan(x, x, Scan(x, x, x, (0.0, torch.inf)), torch.zeros(1, 64, 64, 128), tokens, plan, x)
    layers.gated_group_norm(x, x, RMSNorm(x, 1e-5), 8)
    layers.activate_rows(x, "relu2")


def training():
    x, logits = torch.zeros(2, 16, 128, dtype=getattr(torch, HALF)), torch.zeros(2, 320)
    elementwise.rotate(x, x, x, -1)
    elementwise.swiglu_gradient(x, x, elementwise.swiglu(x, x))
    elementwise.norm_and_rotate_gradient(x, x[0, 0], 1e-6, x, x, elementwise.norm_and_rotate(x, x[0, 0], 1e-6, x, x))
    for tempering in (logprobs.Tempering(1.0), logprobs.Tempering(30.0, 0.03)):
        logprobs.gradient(logits, tempering, *logprobs.statistics(logits, tempering), logits[0], logits[0])


def tree(*dims):
    for dim in map(int, dims):
        x, settings = torch.zeros(2, 2, dim, dtype=torch.bfloat16), (tree_attention.Tree(*integers([[2, 2]] * 2)), 9)
        score_mod = ScoreMod(None, 30.0, x[0, 0])
        results = tree_attention.attend(x, x, x, *settings, score_mod)
        tree_attention.gradients((x, x, x, *results), x, *settings, score_mod._replace(sinks=None))


def quantized(dtype="half"):
    """An FP8 engine's start, and each tile of the 4-bit GEMMs."""
    dtype = HALF if dtype == "half" else dtype
    sizes = {"max_running_requests": 8, "chunked_prefill_size": 8, "quantization": "fp8", "dtype": dtype}
    with runner_of("qwen3_moe", EXPERTS, **sizes) as runner:
        runner.warm_up()
    x, scales = torch.zeros(128, 4096, dtype=getattr(torch, dtype)), torch.zeros(4096, 64)
    layer = Linear(
        torch.zeros(4096, 2048, dtype=torch.uint8),
        None,
        scales=scales,
        gemm=lambda *_: None,
        format=QuantFormat("nf4", 64),
    )
    for m in (16, 64, 128):
        quantized_gemm(layer.format, x[:m], layer.weight, scales, None, x[:m], True)
    dequantize_and_gemm(layer.format, x.flatten(), x[:0], layer.weight[:64], scales, None, x[:0, :64], False)
    for fixed in (False, True):
        scratch = Scratch(x[:4], x[:4], scales, scales, integers([0]), True, fixed, quantized=True)
        layers.project_gated(Normed(x[:4]), layer, x[:4], scratch, x)
        layers.add(x[:4], layer, x[:4], scratch, x)


def packed(count, *formats):
    """These formats in experts, for so many tokens, and integers in a fused and a plain GEMM too."""
    x, ids = torch.zeros(128, 2880, dtype=getattr(torch, HALF)), integers([[0] * 16])
    for format in map(QuantFormat.parse, formats):
        codes, scales = torch.zeros(32, 5760, 1, dtype=torch.uint8), x.to(getattr(torch, format.scale_dtype))
        layer = moe.Experts(codes, codes, format=format, scales=(scales, scales))
        if format.kind == "mxfp4":
            layer = layer._replace(clamp=moe.Clamp(1.702, 7.0), transposed=True, gate_up_bias=x, down_bias=x)
        moe.fused_moe(x, layer, moe.Routing(x.float(), integers([[0] * 4] * int(count)), x.float(), ids, ids, x, x), x)
        if format.has_zero_points:
            quantized_gemm(format, x, codes[0], scales, None, x, True)
            scratch = Scratch(x[:4], x[:4], x.float(), x.float(), ids, True, ROOM < 200_000, quantized=True)
            layers.add(x[:4], Linear(codes[0], None, None, scales, lambda *_: None, format), x[:4], scratch, x)


def in_fp8(dtype="half", dim=128):
    """The KV cache, and each tile of the GEMM in FP8 arithmetic."""
    attention(dtype, dim, 64, cached=torch.uint8)
    x, ids = torch.zeros(4096, 4096, dtype=getattr(torch, HALF)), integers([0] * 16)
    codes, scales = x.view(torch.uint8)[:, :4096].contiguous(), torch.zeros(4096, 32)
    cache, qkv = codes[0].view(1, 2, 1, 16, 128), x[:5].view(16, 10, 128)
    rope_args = RopeArgs(StepTokens(*[ids] * 4), scales, None, cache, cache_scales=scales, key_bias=x)
    layers.rope_and_store_kv(qkv, rope_args)
    fp8.quantize_into(x, Rows(codes, scales))
    scratch = Scratch(x, x, scales, scales, ids, True, fp8_inputs=Rows(codes, scales))
    layers.rms_norm(x, RMSNorm(x, 1e-6), x, scratch.fp8_inputs)
    for m, n, groups, gated in FP8_GEMMS if CAPABILITY >= 89 else ():
        layer, out = Linear(codes, None, None, scales[:, :groups]), x.view(-1)[: m * n].view(m, n)
        w8a8.gemm(Normed(x[:m]), layer, out, scratch, accumulate=not gated, gated=gated)


def details():
    """And the fp32 head."""
    logits, lines = torch.zeros(2, 151936), torch.zeros(2, dtype=torch.int64)
    for maxima in (None, logits):
        summarize(logits, Distributions(lines, logits, logits, lines, lines), logits, maxima)
    masks = torch.zeros(2, 18992, dtype=torch.uint8)
    bitmask.pack_survivors(logits, lines, logits, masks)
    bitmask.apply_token_bitmask(logits, lines, masks)
    for m in (64, 128) if CAPABILITY >= 80 else ():
        x = torch.zeros(m, 2048)
        bf16x3_triton.gemm(x, x, logits, torch.zeros(2, m, 2048, dtype=torch.bfloat16))


def lora_args(dtype):
    tables = make_tables(4, 16)
    region = new_region(tables.tokens.device, "blocks")
    return LoRAArgs(LoRABlocks(region, tables, tables.length, dtype, 16), LoRAOffsets(2**31, 16, (16,)))


def unfused():
    """An MLP with an adapter, for more tokens than the fused GEMMs take."""
    x = torch.zeros(2048, 16, dtype=getattr(torch, HALF))
    scratch = Scratch(x, x, x.float(), x.float(), integers([0]), True)
    layers.project_gated(Normed(x), Linear(x[:16], None, lora_args(x.dtype)), x[:, :8], scratch, x)


def long_k():
    """A projection whose K splits are added up by the norm's kernel."""
    weight = torch.zeros(64, 2048, dtype=getattr(torch, HALF))
    for x in weight[:8], weight:
        hidden, room = x[:, :64].contiguous(), weight.float().flatten()
        scratch = Scratch(hidden, x, room, room, integers([0]), True)
        layers.add_and_norm(x, Linear(weight, weight[0]), hidden, RMSNorm(weight[0], 1e-6), scratch, weight)


def experts(*counts):
    """gpt-oss's with an adapter, for so many tokens, and DeepSeek's router."""
    dtype, ids = getattr(torch, HALF), integers([[0] * 16])
    x = torch.zeros(32, 2880, dtype=dtype)
    stacks = (x[0, :1].expand(32, 2880, outputs) for outputs in (5760, 2880))
    layer = moe.Experts(*stacks, "silu", moe.Clamp(1.702, 7.0), True, x, x, (lora_args(dtype),) * 2)
    for count in map(int, counts):
        routing = moe.Routing(torch.zeros(count, 256), integers([[0] * 4] * count), x.float(), ids, ids, x, x)
        moe.fused_moe(x, layer, routing, x)
    moe.select_experts(routing, ids, moe.Router(True, True, (8, 4), 2.5, correction=x.float()))


def latent_attention(dtype="half", heads=20, order="any"):
    """At the sizes of GLM's small MoE, with an adapter."""
    attention(dtype, 576, 64, heads, order, latent_dim=512)
    dtype, ids = getattr(torch, HALF if dtype == "half" else dtype), integers([0] * 16)
    queries, wide = (torch.zeros(16, int(heads), width, dtype=dtype) for width in (256, 576))
    rope_args = RopeArgs(StepTokens(*[ids] * 4), torch.zeros(1, 64), None, torch.zeros(1, 1, 1, 64, 576, dtype=dtype))
    latent.store_latent(wide[:, 0], RMSNorm(wide[0, 0, :512], 1e-6), queries, wide, rope_args)
    up = latent.UpProjection(torch.zeros(int(heads), 448, 512, dtype=dtype), lora_args(dtype))
    latent.absorb_keys(queries[..., :192], up, wide[..., :512], False)
    latent.expand_values(wide[..., :512], up, queries, False)


def attention(dtype, dim, page, group=8, order="any", latent_dim=0, cached=None):
    """With a soft cap, sinks and bidirectional images."""
    dtype, dim, page, group = getattr(torch, HALF if dtype == "half" else dtype), int(dim), int(page), int(group)
    tables, cache = make_tables(512, 256, page), torch.zeros(1, 2, 1, page, dim, dtype=cached or dtype)
    scales = torch.zeros(1, 2, 1, page, 1) if cached else None
    region = new_region(cache.device, "parts")
    kernels = PagedAttention(region, tables, group, cache, None, 512, order == "fixed", latent_dim, dtype)
    score_mod = ScoreMod(0.1) if latent_dim else ScoreMod(0.1, 30.0, torch.zeros(group, dtype=dtype), tables.length)
    for count in (1, 512):
        tokens, qkv = StepTokens(*[integers(range(count))] * 4), torch.zeros(count, group + 2, dim, dtype=dtype)
        kernels.decode(qkv, cache, tokens, qkv, score_mod, scales)
    kernels.prefill(qkv, cache, tokens, tokens.rows, 1, qkv, score_mod, scales)
    window_slots(tables, tokens, tokens.slots)
    if not (latent_dim or cached):
        store_kv(*qkv.split([group, 1, 1], 1), qkv, cache, tokens.slots)


PARTS = {
    part.__name__: part
    for part in (
        start,
        deterministic,
        attention,
        latent_attention,
        recurrent,
        mamba,
        experts,
        training,
        tree,
        unfused,
        long_k,
        quantized,
        packed,
        in_fp8,
        details,
    )
}
driver = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
driver.get_current_target.return_value = GPUTarget("cuda", CAPABILITY, 32)
driver.get_current_device.return_value = 0
triton.runtime.driver.set_active(driver)

with (
    mock.patch.object(JITFunction, "run", compile_only),
    mock.patch("rollout.attention.triton.INTERPRETED", True),
    mock.patch("torch.cuda.stream", contextlib.nullcontext),
):
    for part in sys.argv[3:]:
        name, *arguments = part.split(",")
        PARTS[name](*arguments)
print(json.dumps(list(built.values())))
