"""From LLaMA-Factory's model arguments to an engine.

Its own loader builds the model in host memory, so adapters, added tokens and value heads mean what they mean there,
and the device only ever holds the engine's copy.
"""

from __future__ import annotations

import copy
import dataclasses
import gc
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from llamafactory.model import load_config, load_model, load_valuehead_params
from llamafactory.model.model_utils.rope import configure_rope

from integrations.generation_config import inherited
from rollout import RolloutEngine

_REFUSED = ("quantization_bit", "use_unsloth", "use_kt", "mixture_of_depths")
_OF_OTHER_ENGINES = ("vllm_", "sglang_", "flash_attn", "use_kv_cache", "offload_folder")
_DECIDED_BY = {
    "tokenizer": "model_name_or_path",
    "tokenizer_path": "model_name_or_path",
    "revision": "model_revision",
    "skip_tokenizer_init": "model_name_or_path",
    "download_dir": "cache_dir",
    "lora_paths": "adapter_name_or_path",
    "dtype": "infer_dtype",
    "trust_remote_code": "trust_remote_code",
    "is_embedding": "stage",
}


def check_arguments(model_args: Any, options: Mapping[str, Any]) -> None:
    for name in options.keys() & _DECIDED_BY:
        raise ValueError(f"the engine option {name} follows from LLaMA-Factory's {_DECIDED_BY[name]}: set that")
    fields = (field for field in dataclasses.fields(model_args) if field.init)
    given = [field.name for field in fields if getattr(model_args, field.name) != field.default]
    refused = [name for name in given if name in _REFUSED]
    if refused:
        raise ValueError(f"rollout does not support {', '.join(refused)}")
    unused = [name for name in given if name.startswith(_OF_OTHER_ENGINES)]
    if unused:
        warnings.warn(f"rollout does not use {', '.join(unused)}; its own options go in rollout_config", stacklevel=2)


def load_engine(
    model_args: Any, finetuning_args: Any, tokenizer: Any, stop_ids: list[int], options: Mapping[str, Any]
) -> tuple[RolloutEngine, dict[str, Any]]:
    """Also returns those of the checkpoint's generation settings that apply. `tokenizer` may be a processor."""
    config, scores = load_config(model_args), finetuning_args.stage != "sft"
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{model_args.model_name_or_path} is quantised, which is not supported under LLaMA-Factory")
    if scores:
        _check_value_head(model_args, finetuning_args.stage)
    options = {
        "dtype": model_args.infer_dtype,
        "trust_remote_code": model_args.trust_remote_code,
        "is_embedding": scores,
        "allow_auto_truncate": True,
        **options,
    }
    rope = _rope_overrides(config, model_args)
    if rope:
        if "json_model_override_args" in options:
            raise ValueError("rope_scaling and json_model_override_args cannot be combined: put both in the latter")
        options["json_model_override_args"] = rope

    on_host = copy.copy(model_args)
    on_host.device_map, on_host.rope_scaling, on_host.flash_attn = None, None, "auto"
    model = load_model(getattr(tokenizer, "tokenizer", tokenizer), on_host, finetuning_args, add_valuehead=scores)
    inner = model.pretrained_model if scores else model
    generation = inherited(inner.generation_config, overridden=("num_beams",))
    # The engine stops at every id that the model calls EOS, and LLaMA-Factory only at its template's.
    inner.config.eos_token_id = inner.config.get_text_config().eos_token_id = None
    inner.generation_config.eos_token_id = stop_ids
    engine = RolloutEngine(model, tokenizer, **options)
    del model, inner
    gc.collect()  # LLaMA-Factory's patches make the model refer to itself
    return engine, generation


def _check_value_head(model_args: Any, stage: str) -> None:
    """Without one, LLaMA-Factory's loader leaves a random head."""
    source = (model_args.adapter_name_or_path or [model_args.model_name_or_path])[-1]
    if "v_head.summary.weight" not in (load_valuehead_params(source, model_args) or {}):
        raise ValueError(
            f"stage={stage} loads a reward model, but {source} has no value_head.safetensors; to chat, set stage=sft"
        )


def _rope_overrides(config: Any, model_args: Any) -> dict[str, Any]:
    """LLaMA-Factory writes a float context and drops rope_theta, so it cannot be given a real configuration."""
    names = ("rope_scaling", "max_position_embeddings")
    before = {name: getattr(config, name) for name in names if hasattr(config, name)}
    configure_rope(after := SimpleNamespace(**before), model_args)
    if vars(after) == before:
        return {}
    return {"rope_scaling": after.rope_scaling, "max_position_embeddings": int(after.max_position_embeddings)}
