"""How a model is divided among ranks. Each holds a narrower model, with fewer heads, MLP columns and tokens.

A parameter's `ShardSpec` follows from its shapes in the two models.
"""

from __future__ import annotations

from dataclasses import replace

from rollout.kernels.gated_delta.reference import GatedDeltaShape
from rollout.layers.cache_spec import KVCacheSpec
from rollout.models.spec import ModelSpec


def shard_model_spec(spec: ModelSpec, size: int) -> ModelSpec:
    """What each of `size` ranks runs."""
    if size == 1:
        return spec
    full = spec.decoder
    if full is None:
        raise ValueError(f"tp_size needs our own decoder, and {spec.class_name} runs on transformers' modules")

    if full.qk_norm == "whole":
        raise ValueError(f"tp_size does not work with {spec.class_name}, which norms its queries across all heads")
    if "qkv_proj" in full.fused and full.paged[0].kv_heads < size:
        raise ValueError(
            f"tp_size={size} is more than the key heads of {spec.class_name}, whose qkv_proj is one matrix"
        )

    def divide(name: str, count: int) -> int:
        if count % size:
            raise ValueError(f"tp_size={size} does not divide the model's {name}, {count}")
        return count // size

    def shard(layer: KVCacheSpec | GatedDeltaShape) -> KVCacheSpec | GatedDeltaShape:
        if isinstance(layer, GatedDeltaShape):
            key_heads = divide("key heads of linear attention", layer.key_heads)
            return layer._replace(key_heads=key_heads, value_heads=layer.value_heads // size)
        heads = divide("attention heads", layer.heads)
        kv_heads = 1 if size % layer.kv_heads == 0 else divide("key and value heads", layer.kv_heads)
        return replace(layer, heads=heads, kv_heads=kv_heads)

    attention = tuple(map(shard, full.attention))
    moe = full.moe
    if moe is not None:
        moe = moe._replace(
            intermediate_size=divide("size of an expert", moe.intermediate_size),
            shared_size=divide("size of the shared expert", moe.shared_size),
        )
    local = replace(
        full,
        vocab_size=-(-full.vocab_size // size),
        intermediate_size=divide("intermediate_size", full.intermediate_size),
        attention=attention,
        moe=moe,
    )
    return replace(spec, decoder=local)
