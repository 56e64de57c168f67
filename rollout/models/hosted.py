"""A transformers model of the engine's own, whose parameters lie in the engine's memory."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rollout.layers.lora_layout import Projection
from rollout.layers.parameter_table import ParameterTable
from rollout.models.spec import ModelSpec

IMPLEMENTATION = "rollout"  # our name in transformers' registry of attention functions
_SWITCHED_OFF = ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits")


class TransformersModel:
    def __init__(
        self, spec: ModelSpec, table: ParameterTable, device: torch.device, left_out: tuple[str, ...] = ()
    ) -> None:
        """Modules whose names start with one of `left_out` get no memory, and must not be called."""
        self.model = model = _build(spec, device)
        self.dtype = table.dtype
        names = {module: name for name, module in model.named_modules()}
        self.head: Any = model.get_output_embeddings() if spec.task == "generate" else None
        self.head_name = None if self.head is None else f"{names[self.head]}.weight"
        self.embedding_name = f"{names[model.get_input_embeddings()]}.weight"
        if self.head is not None and self.head.weight.shape != model.get_input_embeddings().weight.shape:
            raise ValueError(f"{spec.class_name} cannot be served, because its head and its embedding differ in shape")
        wide = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        if table.dtype == torch.float16:
            wide += getattr(model, "_keep_in_fp32_modules", None) or ()
        for name, place, key in _places(model):
            if name != self.head_name and not name.startswith(left_out):
                if not place[key].is_floating_point():
                    raise ValueError(f"{name} is {place[key].dtype}, and the engine holds only floats as weights")
                dtype = torch.float32 if any(re.search(pattern, name) for pattern in wide) else table.dtype
                tensor = table.add(name, tuple(place[key].shape), dtype)
                table.parameters[name].on_every_rank = False
                place[key] = parameter(tensor) if isinstance(place[key], nn.Parameter) else tensor
        self.projections: dict[object, Projection] = {}  # by their modules
        for module, name in names.items():
            if (
                type(module) in (nn.Linear, transformers.Conv1D)
                and re.search(r"\.\d+\.", name)
                and "expert" not in name
            ):
                rows, inputs = module.weight.shape[:: -1 if isinstance(module, transformers.Conv1D) else 1]
                self.projections[module] = Projection(inputs, {name: rows})

    def use_attention(self, name: str) -> None:
        """In the language model. Towers keep their own."""
        kinds = type(self.model.config), type(self.model.config.get_text_config())
        for config in {id(each): each for module in self.model.modules() if (each := _config_of(module))}.values():
            if isinstance(config, kinds):
                config._attn_implementation_internal = name  # the public property would pass it on to the towers


def parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if isinstance(config, transformers.PretrainedConfig) else None


def _places(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """What a `state_dict` holds: its name, and where it is kept."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for place in (module._parameters, module._buffers):
            for key in list(place):
                if place[key] is not None and key not in module._non_persistent_buffers_set:
                    yield f"{prefix}.{key}".lstrip("."), place, key


def _build(spec: ModelSpec, device: torch.device) -> Any:
    """With its parameters on no device, and the buffers that no checkpoint holds, such as RoPE's, on `device`."""
    from transformers.modeling_utils import set_zero3_state  # takes seconds, which our own decoder does not pay

    config, name = copy.deepcopy(spec.config), spec.class_name
    for each in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        each.dtype = None  # or transformers would change torch's default while it builds
        for key in _SWITCHED_OFF:
            if getattr(each, key, False):
                setattr(each, key, False)
        each.return_dict = True
    try:
        # Under ZeRO-3, transformers would shard nested models as it builds them, unless it believes that it already is.
        with torch.device("meta"), torch.random.fork_rng(devices=[]), set_zero3_state():
            model = getattr(transformers, name)(config).eval()
        derived = [(module, key) for module in model.modules() for key in module._non_persistent_buffers_set]
        derived = [(module, key) for module, key in derived if module._buffers.get(key) is not None]
        for module, key in derived:
            blank = module._buffers[key]
            if blank.dtype == torch.get_default_dtype():  # which a trainer may have set to 16 bits
                blank = blank.float()
            module._buffers[key] = torch.full_like(blank, torch.nan if blank.is_floating_point() else 0, device="cpu")
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
            if isinstance(module, transformers.PreTrainedModel):  # we pad nothing, and the check waits for the device
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
    except Exception as error:
        raise ValueError(f"transformers cannot build a {name} from the model's configuration: {error!r}") from error
    for module, key in derived:
        if module._buffers[key].isnan().any():
            raise ValueError(f"transformers does not initialise {type(module).__name__}.{key} of a {name}")
        module._buffers[key] = module._buffers[key].to(device)
    return model
