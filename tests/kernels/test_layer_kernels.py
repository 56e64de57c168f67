import random

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, assert_same, integers, make_tables, normal, poison, quantized

from rollout.common.step import STOPPED
from rollout.kernels.embedding import reference as rows
from rollout.kernels.embedding import triton as rows_triton
from rollout.kernels.layers import reference as layers
from rollout.kernels.layers import triton as layers_triton
from rollout.kernels.lora import triton as lora_triton
from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks, LoRAOffsets
from rollout.kernels.operands import M_PADDING, Linear, RMSNorm, RopeArgs, Scratch
from rollout.kernels.tables import StepTokens
from rollout.layers.quantization import FP8
from rollout.memory import new_region

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("seed", range(3))]


@pytest.fixture
def chance(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def random_linear(outputs, inputs, bias, dtype):
    return Linear(normal(outputs, inputs, dtype=dtype) / inputs**0.5, normal(outputs, dtype=dtype) if bias else None)


def with_adapters(chance, linears, count, parts):
    """Adapter 1 has two LoRA blocks and adapter 2 one. A third of the tokens have neither."""
    dtype, region, tables = linears[0].weight.dtype, new_region(DEVICE, "the LoRA blocks"), make_tables(3, 16)
    tables.adapter[:3] = integers([0, 1, 2])
    rows = integers(chance.choices(range(3), k=count))
    lora_blocks, places = LoRABlocks(region, tables, rows, dtype, lora_triton.scratch_size(count)), []
    region.map()
    lora_blocks.shrunk.fill_(torch.nan)
    lora_blocks.kept = region, tables
    for linear, sizes in zip(linears, parts, strict=True):
        places.append(LoRAOffsets(places[-1].end if places else 0, linear.weight.shape[1], sizes))
    values = normal(3, places[-1].end, dtype=dtype) / (4 * max(place.inputs for place in places) ** 0.25)
    lora_blocks.use(list(zip(values, (1, 2, 1), strict=True)))
    return [
        linear._replace(lora_args=LoRAArgs(lora_blocks, place)) for linear, place in zip(linears, places, strict=True)
    ]


def padded(values):
    """With NaN in the lines beyond, which a GEMM may read."""
    buffer = poison(-(-len(values) // M_PADDING) * M_PADDING, values.shape[1], dtype=values.dtype)
    return buffer[: len(values)].copy_(values)


def random_rotation(chance, count, dim, qk_norm, dtype):
    """The first token is padding."""
    pages = count // 16 + 2
    slots = integers([-1, *chance.sample(range(pages * 16), count - 1)])
    positions = integers([-1, *chance.choices(range(100), k=count - 1)])
    norms = (RMSNorm(normal(dim, dtype=dtype), 1e-6), RMSNorm(normal(dim, dtype=dtype), 1e-6)) if qk_norm else None
    cache = normal(pages, 2, 2, chance.randint(1, 2), 16, dim, dtype=dtype)
    return RopeArgs(StepTokens(slots, slots, positions, slots), normal(100, dim), norms, cache)


def run_layer(kernels, x, residual, norm, linears, rope_args, batch_invariant=False):
    """Each op feeds the next, as in a layer, because a fused GEMM finishes the norm of the one before."""
    (count, hidden), dtype, (into, gated, qkv) = residual.shape, x.dtype, linears
    squares, partial, arrivals = kernels.scratch_size(hidden)
    scratch = Scratch(
        padded(poison(count, hidden, dtype=dtype)),
        poison(count, len(gated.weight), dtype=dtype),
        poison(squares),
        poison(partial),
        integers([0] * arrivals),
        aligned=hidden % 8 == x.shape[1] % 8 == 0,
        batch_invariant=batch_invariant,
        quantized=into.format is not None,
        activation="gelu" if norm.offset else "silu",  # as in Gemma
        dequantized=poison(64 * max(hidden, x.shape[1]) * 3, dtype=dtype),
    )
    kv_heads, _, dim = rope_args.cache.shape[3:]

    def attention_inputs(normed):
        out, cache = poison(count, len(qkv.weight) // dim, dim, dtype=dtype), rope_args.cache.clone()
        kernels.project_qkv(normed, qkv, out, rope_args._replace(cache=cache[:, 1]), scratch, into.weight)
        return out[:, : -2 * kv_heads], cache.flatten(0, 4)

    residual, activated = residual.clone(), poison(count, len(gated.weight) // 2, dtype=dtype)
    first = attention_inputs(kernels.rms_norm(residual, norm, scratch.normed))
    normed = kernels.add_and_norm(padded(x), into, residual, norm, scratch, gated.weight)
    kernels.project_gated(normed, gated, activated, scratch, qkv.weight)
    second = attention_inputs(normed)
    branch = poison(count, hidden, dtype=dtype)
    kernels.project_branch(padded(x), into, branch, scratch, gated.weight)
    assert not scratch.arrivals.any()
    return residual, activated, branch, *first, *second


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")  # in lanes that are then not selected
@pytest.mark.parametrize(
    ("most", "scale"),
    [
        *((most, 1) for most in (8, 16, 40, 72)),
        *(pytest.param(most, 16, marks=pytest.mark.gpu) for most in (8, 16, 32, 64, 140, 250)),
        *(pytest.param(most, 6, marks=pytest.mark.gpu) for most in (400, 1024, 1100)),
    ],
)
def test_layer(chance, dtype, seed, most, scale):
    check_layer(chance, dtype, seed, most, scale, adapted=False)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
@pytest.mark.parametrize(
    ("sizes", "scale"),
    [
        ((8, 16, 72), 0.6),
        *(pytest.param(*each, marks=pytest.mark.gpu) for each in [((8, 16, 64), 16), ((250, 400, 1100), 6)]),
    ],
)
def test_layer_with_adapters(chance, dtype, seed, sizes, scale):
    check_layer(chance, dtype, seed, sizes[seed], scale, adapted=True)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
@pytest.mark.parametrize(("most", "scale"), [(40, 0.5), pytest.param(1100, 8, marks=pytest.mark.gpu)])
def test_layer_in_fixed_order(chance, dtype, seed, most, scale):
    check_layer(chance, dtype, seed, most, scale, adapted=seed == 2, batch_invariant=True)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
@pytest.mark.parametrize(
    ("sizes", "scale"),
    [
        ((8, 16, 40), 0.9),
        *(
            pytest.param(each, 8, marks=pytest.mark.gpu)
            for each in [(16, 8, 40), (8, 16, 64), (64, 32, 300), (300, 1100, 1100)]
        ),
    ],
)
def test_layer_with_quantised_weights(chance, dtype, seed, sizes, scale):
    format = ("fp8/128" if sizes[0] == 16 else str(FP8), "nf4/64", "fp4/32")[seed]
    check_layer(chance, dtype, seed, sizes[seed], scale, seed == 1, batch_invariant=seed == 2, format=format)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
@pytest.mark.parametrize(
    ("most", "sizes"),
    [
        (8, (40, 296)),
        (40, (72, 200)),
        *(pytest.param(most, (896, 2432), marks=pytest.mark.gpu) for most in (8, 32, 128, 256)),
    ],
)
def test_layer_whose_k_splits_are_added_by_the_norm(chance, dtype, seed, most, sizes, monkeypatch):
    add_branch, stacks = layers_triton.add_branch, []
    monkeypatch.setattr(layers_triton, "add_branch", lambda *given: stacks.append(len(given[0])) or add_branch(*given))
    check_layer(chance, dtype, seed, most, 1, adapted=seed == 2, sizes=sizes)
    assert [splits > 1 for splits in stacks] == [True] * (dtype.itemsize == 2)


def check_layer(chance, dtype, seed, most, scale, adapted, batch_invariant=False, format=None, sizes=None):
    count, unit = chance.randint(most - 6, most), 1 if not seed else 64 if format else 8
    hidden, inner = sizes or (chance.randint(-(-8 // unit), int(150 * scale) // unit) * unit for _ in range(2))
    dim = chance.choice([[8, 24], [16, 32, 64, 128], [64, 128]][seed])
    rope_args = random_rotation(chance, count, dim, qk_norm=seed == most % 3 != 1, dtype=dtype)
    heads = rope_args.cache.shape[3] * (chance.randint(1, 1 + int(scale)) + 2)
    shapes = (hidden, 2 * inner), (2 * inner, hidden), (heads * dim, hidden)
    linears = [random_linear(*shape, seed == 1, dtype) for shape in shapes]
    if adapted:
        keys = rope_args.cache.shape[3] * dim
        parts = (hidden,), (inner, inner) if seed else (inner, 1, inner - 3, 2), (heads * dim - 2 * keys, keys, keys)
        linears = with_adapters(chance, linears, count, parts)
    for index, linear in enumerate(linears) if format else ():
        method, (codes, scales) = quantized(linear.weight, format)
        linears[index] = linear._replace(weight=codes, scales=scales, gemm=method.gemm, format=method.format)
    norm, x, residual = RMSNorm(normal(hidden, dtype=dtype), 1e-5), normal(count, 2 * inner), normal(count, hidden)
    norm = norm._replace(offset=int(seed == 2 and inner > 16))  # a short row of GELUs can be all rounding
    residual[0] *= 3000  # some tokens carry huge values, which must not overflow before their norm
    inputs = x.to(dtype), residual.to(dtype), norm, linears, rope_args
    results = run_layer(layers_triton, *inputs, batch_invariant)
    for got, expected in zip(results, run_layer(layers, *inputs), strict=True):
        assert_close(got, expected, slack=3)
    for few in [few for few in (3, 16, 64, 300) if batch_invariant and few < count]:
        part = run_layer(
            layers_triton,
            inputs[0][:few],
            inputs[1][:few],
            norm,
            linears,
            rope_args._replace(tokens=rope_args.tokens.first(few)),
            batch_invariant,
        )
        for got, expected in zip(part[:3], results, strict=False):
            assert_same(got, expected[:few])


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_head(chance, dtype):
    count, hidden, vocab = chance.randint(1, 4), chance.randint(8, 300), chance.randint(8, 300)
    x, weight, out = normal(count, hidden, dtype=dtype), normal(vocab, hidden, dtype=dtype), poison(count, vocab)
    layers_triton.head(x, weight, out, Scratch(x, x, poison(1), poison(1), integers([0]), aligned=False))
    assert_close(out, x.double() @ weight.double().T)


def test_embed(chance, dtype):
    hidden, tables = chance.randint(8, 300), make_tables(rows=6, context=100)
    weight = normal(50, hidden, dtype=dtype)
    tables.tokens.random_(50), tables.pages.random_(1000), tables.length.random_(20, 100)
    tables.status[2] = STOPPED
    which, behind = integers([2, *chance.choices(range(6), k=9)]), integers(chance.choices(range(1, 20), k=10))
    results, aliases = [], chance.choice([None, integers(chance.choices(range(50), k=50))])
    for kernels in (rows_triton, rows):
        tokens, out = StepTokens(which, behind, behind * 0, behind * 0), poison(10, hidden, dtype=dtype)
        kernels.embed(tables, tokens, weight, out, aliases)
        kernels.window_slots(tables, tokens, slots := behind * 0)
        assert torch.equal(slots, tokens.slots)
        results.append((tokens.positions, tokens.slots, out))
    assert all(map(torch.equal, *results))
    assert results[0][0][0] == -1


@pytest.mark.parametrize(("key_dim", "value_dim"), [(32, 32), (24, 12), (8, 20)])
def test_store_kv(chance, dtype, key_dim, value_dim):
    """The three are laid out as transformers' modules may leave them."""
    dim, slots = max(key_dim, value_dim), integers([chance.randint(17, 47), -1, 0, 15, 16])
    q = normal(6, 5, key_dim, dtype=torch.float32).transpose(0, 1)
    k = normal(5, 3, 2 * key_dim, dtype=dtype)[..., key_dim:]
    v = normal(5, value_dim, 3, dtype=dtype).mT
    before, results = normal(3, 2, 2, 3, 16, dim, dtype=dtype), []
    for kernels in (rows_triton, rows):
        results.append((normal(5, 12, dim, dtype=dtype), before.clone()))
        kernels.store_kv(q, k, v, results[-1][0], results[-1][1][:, 1], slots)
    assert all(map(torch.equal, *results))
    assert (results[0][1] != before).any(-1).sum() == 4 * 2 * 3


def test_copy_pages(chance, dtype):
    cache = normal(6, chance.randint(1, 3), 2, chance.randint(1, 3), 16, chance.choice([8, 24, 1100]), dtype=dtype)
    copies = integers([(4, 0, chance.randint(1, 15)), (4, 5, 15), (1, 2, 1)])
    got, expected = cache.clone(), cache.clone()
    rows_triton.copy_pages(got, copies)
    rows.copy_pages(expected, copies)
    assert torch.equal(got, expected)
    assert not torch.equal(got, cache)


def test_gates_partial_rope_and_zero_centered_norms(chance, dtype):
    count, dim = chance.randint(2, 9), chance.choice([16, 24, 256])
    rope_args = random_rotation(chance, count, dim, qk_norm=True, dtype=dtype)
    norms = tuple(norm._replace(offset=1) for norm in rope_args.norms)
    kv_heads = rope_args.cache.shape[3]
    gated, x = normal(count, 10 + 2 * kv_heads, dim, dtype=dtype), normal(count, dim, dtype=dtype)
    rope_args = rope_args._replace(
        rope=normal(100, chance.choice([2, dim // 4, dim])),
        norms=norms,
        projected=gated,
        interleaved=chance.random() < 0.4,
    )

    def run(kernels):
        qkv, cache = poison(count, 5 + 2 * kv_heads, dim, dtype=dtype), rope_args.cache.clone()
        kernels.rope_and_store_kv(qkv, rope_args._replace(cache=cache[:, 1]))
        heads, tokens = gated[:, :5].clone(), gated[:, 0].clone()
        kernels.gate_heads(heads, gated)
        kernels.gate_tokens(tokens, x, x[:1] / dim)
        residual, wide = x.clone(), gated.clone()
        added = [
            kernels.add_branch(tokens, post, 0.5, residual, norm, x.clone(), None if norm else x[0, :1]).values.clone()
            for post, norm in (norms, (None, norms[1]), (norms[0], None))
        ]
        kernels.rms_norm(wide[:, 1], norms[0], wide[:, 1])
        return qkv[:, :5], cache.flatten(0, 4), heads, tokens, *added, wide

    for got, expected in zip(run(layers_triton), run(layers), strict=True):
        assert_close(got, expected, slack=2)


@pytest.mark.parametrize("parts", [0, 1, 2], ids=["q", "qk", "qkv"])
def test_normed_values_and_projections_without_some_parts(chance, dtype, parts):
    count, dim = chance.randint(2, 5), chance.choice([16, 24, 512])
    rope_args = random_rotation(chance, count, dim, qk_norm=True, dtype=dtype)._replace(value_norm=True)
    kv_heads = rope_args.cache.shape[3]
    projected = normal(count, 3 + parts * kv_heads, dim, dtype=dtype)

    def run(kernels):
        qkv = projected.clone() if parts == 2 else poison(count, 3 + 2 * kv_heads, dim, dtype=dtype)
        cache = rope_args.cache.clone()
        kernels.rope_and_store_kv(
            qkv, rope_args._replace(cache=cache[:, 1], projected=None if parts == 2 else projected)
        )
        assert torch.equal(cache, rope_args.cache) == (parts == 0)
        return qkv[:, :3], cache.flatten(0, 4)

    for got, expected in zip(run(layers_triton), run(layers), strict=True):
        assert_close(got, expected, slack=2)


def test_activations_and_norms_of_parts_of_rows(chance, dtype):
    count, width = chance.randint(1, 4), 3 * chance.randint(8, 500)
    x, wide, norm = (
        normal(count, width, dtype=dtype),
        normal(count, 2, width, dtype=dtype),
        RMSNorm(normal(width, dtype=dtype), 1e-5),
    )

    def run(kernels):
        squared, gated, grouped = x.clone(), x.clone(), x.clone()
        kernels.activate_rows(squared, "relu2")
        kernels.activate_rows(gated, "gelu", wide[:, 1], 0.7)
        kernels.gated_group_norm(grouped, wide[:, 0], norm, 3)
        return squared, gated, grouped, kernels.rms_norm(wide[:, 1], norm, x.clone()).values

    for got, expected in zip(run(layers_triton), run(layers), strict=True):
        assert_close(got, expected)
