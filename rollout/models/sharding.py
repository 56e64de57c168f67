"""How a model is divided among ranks. Each holds a narrower model, with fewer heads, MLP columns and tokens.

A parameter's `ShardSpec` follows from its shapes in the two models.
"""

from __future__ import annotations

from dataclasses import replace

from rollout.models.spec import ModelSpec


def shard_model_spec(spec: ModelSpec, size: int) -> ModelSpec:
    """What each of `size` ranks runs."""
    if size == 1:
        return spec
    full = spec.decoder
    if full is None:
        raise ValueError(f"tp_size needs our own decoder, and {spec.class_name} runs on transformers' modules")

    if full.per_layer_inputs is not None:
        raise ValueError(f"tp_size does not work with {spec.class_name}, which has an embedding for each layer")
    if full.fused_qkv and full.paged[0].kv_heads < size:
        raise ValueError(
            f"tp_size={size} is more than the key heads of {spec.class_name}, whose qkv_proj is one matrix"
        )

    def divide(name: str, count: int) -> int:
        if count % size:
            raise ValueError(f"tp_size={size} does not divide the model's {name}, {count}")
        return count // size

    attention = tuple(mixer and mixer.shard(size, divide) for mixer in full.attention)
    moe = full.moe
    if moe is not None:
        moe = moe._replace(
            intermediate_size=divide("size of an expert", moe.intermediate_size),
            shared_size=divide("size of the shared expert", moe.shared_size),
        )
    local = replace(
        full,
        vocab_size=-(-full.vocab_size // size),
        intermediate_size=tuple(divide("intermediate_size", each) for each in full.intermediate_size),
        attention=attention,
        moe=moe,
    )
    return replace(spec, decoder=local)
