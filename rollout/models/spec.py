"""What kind of model a configuration describes, what it is for, and which path runs it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from transformers.models.auto import modeling_auto as auto

from rollout.common import checks
from rollout.common.modalities import Modality
from rollout.layers.quantization import Quantization
from rollout.models.config import build_config, material_settings
from rollout.models.decoder_spec import DecoderSpec, read_decoder
from rollout.models.families import FAMILIES, VISION_FAMILIES

Task = Literal["generate", "score", "encode"]

_GENERATING = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_TOWERS = "vision_config", "audio_config"
_CONTEXT_UNSTATED = 2048


@dataclass(frozen=True, eq=False)
class ModelSpec:
    config: Any  # transformers'
    task: Task
    value_head: bool  # it scores by TRL's `v_head`, beside generating or instead
    decoder: DecoderSpec | None  # None on the generic path, where transformers' own modules compute
    tower: bool = True  # whether a vision model comes with it
    fp32_head: bool = False  # the head is kept in fp32, and so is the embedding, to which it may be tied
    quantization: Quantization = field(default_factory=Quantization)
    fp8_cache: bool = False  # keys and values are kept in FP8
    text_alone: str | None = None  # why the engine reads no media, though the model does
    routes: tuple[int, int] | None = None  # the layers, and the experts that a token takes in each; known once it runs

    @property
    def text(self) -> Any:
        """The language model's configuration."""
        return self.config.get_text_config()

    @property
    def vocab_size(self) -> int:
        return checks.integer("the model's vocab_size", getattr(self.text, "vocab_size", None), 1)

    @property
    def sees_images(self) -> bool:
        """Whether the engine has the model's tower."""
        if self.decoder is None:
            return getattr(self.config, "vision_config", None) is not None
        return self.tower and self.config.model_type in VISION_FAMILIES

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """The media that the engine reads for it. The generic path has only images."""
        if not self.sees_images or self.text_alone is not None:
            return ()
        needs: dict[Modality, str] = {"video": "video_token_id", "audio": "audio_config"}
        others = [kind for kind, name in needs.items() if getattr(self.config, name, None) is not None]
        kinds: tuple[Modality, ...] = ("image",) if self.decoder is None else ("image", *others)
        return kinds if self.config.vision_config is not None else tuple(kind for kind in kinds if kind == "audio")

    @property
    def scores(self) -> bool:
        return self.task == "score" or self.value_head

    @property
    def tied(self) -> bool:
        return self.task == "generate" and bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def dtype(self) -> torch.dtype | None:
        return next((each.dtype for each in (self.config, self.text) if isinstance(each.dtype, torch.dtype)), None)

    @property
    def max_context(self) -> int:
        stated = (getattr(self.text, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        context = next(filter(None, stated), _CONTEXT_UNSTATED)
        context = checks.integer("the model's max_position_embeddings", context, 1)
        rope = getattr(self.text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            return max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
        # Beyond this, LongRoPE changes its frequencies by the longest sequence of a batch, for earlier tokens too.
        long = [each for each in (rope, *rope.values()) if isinstance(each, Mapping) and "long_factor" in each]
        return min([context, *(each["original_max_position_embeddings"] for each in long)])

    @property
    def class_name(self) -> str:
        """Of the transformers model that has our weights under our names."""
        if self.task == "score" and not self.value_head:
            names = [auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES]
        elif self.task == "generate":
            names = [*_GENERATING][:: -1 if hasattr(self.config, "vision_config") else 1]
        else:
            names = [auto.MODEL_MAPPING_NAMES]
        for known in names:
            name = known.get(self.config.model_type)
            if name is not None:
                return str(name if isinstance(name, str) else name[0])
        raise ValueError(f"transformers has no {self.config.model_type} decoder that can {self.task}")

    @property
    def saved_class_name(self) -> str:
        """Of the model as it was saved, with a head that the engine may have no use for."""
        return replace(self, task=_task(self.config), value_head=False).class_name

    def difference(self, other: ModelSpec, ignored: Collection[str] = ()) -> str | None:
        """A setting by which the same weights would be another function in the other model."""
        ours, theirs = self._settings(), other._settings()
        if (self.decoder is None) != (other.decoder is None) or ours.get("model_type") != theirs.get("model_type"):
            return "model_type"
        pads = {getattr(spec.text, "pad_token_id", None) for spec in (self, other)}
        differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
        if len(pads) > 1 and self.task == "score" and not self.value_head:  # it decides which token a classifier reads
            differing.insert(0, "pad_token_id")
        return next((name for name in differing if name not in ignored), None)

    def _settings(self) -> dict[str, Any]:
        if self.decoder is None:
            return material_settings(self.config)
        towers = {name: getattr(self.config, name, None) if self.sees_images else None for name in _TOWERS}
        return {**vars(self.decoder), **{name: tower and material_settings(tower) for name, tower in towers.items()}}


def read_spec(
    values: Mapping[str, Any],
    overrides: Mapping[str, Any],
    *,
    generic: bool = False,
    pooling: bool = False,
    value_head: bool = False,
) -> ModelSpec:
    """From the contents of a config.json. With `pooling`, a language model is not to generate."""
    config = build_config(values, overrides, sized={**values, **overrides}.get("model_type") in FAMILIES)
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{config.model_type} is an encoder-decoder model; the engine runs decoders")
    task = _task(config)
    value_head &= task == "generate"
    if task == "generate" and pooling:
        task = "score" if value_head else "encode"
    decoder = None if generic or (config.model_type in VISION_FAMILIES and task != "generate") else read_decoder(config)
    return ModelSpec(config, task, value_head, decoder)


def why_text_alone(spec: ModelSpec, backend: str) -> str | None:
    """None for a model whose media the engine reads, and for one that has none."""
    if spec.decoder is not None:
        bidirectional = backend == "flashinfer" and spec.decoder.bidirectional_images
        return "FlashInfer cannot attend within its images" if bidirectional else None
    if not spec.sees_images:
        hears = getattr(spec.config, "audio_config", None) is not None
        return "on transformers' modules the engine reads no audio" if hears else None
    token = getattr(spec.config, "image_token_id", None)
    body = auto.MODEL_MAPPING.get(type(spec.config), None)
    obstacles = {
        "only a model that generates can be given images": spec.task != "generate",
        "no token of its vocabulary stands for an image": not (isinstance(token, int) and token < spec.vocab_size),
        "transformers' modules get no M-RoPE positions from the engine": hasattr(body, "get_rope_index"),
    }
    return next((obstacle for obstacle, present in obstacles.items() if present), None)


def _task(config: Any) -> Task:
    family = config.model_type
    for name in map(str, checks.listing("the model's architectures", config.architectures or ())):
        if name.endswith("ForSequenceClassification"):
            return "score"
        if name == auto.MODEL_MAPPING_NAMES.get(family):
            return "encode"
        if not name.endswith("ForCausalLM") and all(known.get(family) != name for known in _GENERATING):
            raise ValueError(
                f"{name} is not a causal language model, a sequence classifier or a decoder without a head"
            )
    return "generate"
