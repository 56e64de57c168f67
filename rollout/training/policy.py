"""The transformers model inside a trainer's wrappers, and whether a packed pass computes what its own does."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import nn

from rollout.errors import UnsupportedError
from rollout.models.decoder_spec import DecoderSpec, read_decoder
from rollout.models.mixers import Mixer, Paged

# Settings of modules that draw noise for each token, which siblings would then share.
_NOISE = ("attention_dropout", "neftune_noise_alpha", "jitter_noise", "router_jitter_noise")


class Policy:
    """Raises UnsupportedError, with the reason."""

    spec: DecoderSpec

    def __init__(self, wrapped: nn.Module) -> None:
        if not isinstance(wrapped, nn.Module):
            raise ValueError(f"model must be a transformers or PEFT model, not a {type(wrapped).__name__}")
        modules = list(wrapped.modules())
        self.model: Any = next((each for each in modules if isinstance(each, transformers.PreTrainedModel)), None)
        if self.model is None or self.model.get_output_embeddings() is None:
            raise UnsupportedError(f"{type(wrapped).__name__} holds no transformers model with a language head")
        config = self.model.config
        try:
            spec = read_decoder(config)
        except ValueError as error:
            raise UnsupportedError(f"the packed pass cannot read the model's configuration: {error}") from error
        if spec is None:
            raise UnsupportedError(
                f"the packed pass covers the fast path's models, and this {config.model_type} is none"
            )
        self.spec = spec
        self.body = self.model.get_submodule(spec.prefix)
        self.layers = list(self.body.layers)
        if len(self.layers) != len(spec.attention):
            raise UnsupportedError(
                f"the model has {len(self.layers)} layers, and its configuration {len(spec.attention)}"
            )
        self.head = self._find_head()
        self.device: torch.device = next(self.model.parameters()).device
        # Towers are never called, so it does not matter that theirs are among them.
        configs = (vars(module).get("config") for module in modules)
        self.configs = list(
            {id(each): each for each in configs if isinstance(each, transformers.PretrainedConfig)}.values()
        )
        self.mixers: list[tuple[nn.Module, Mixer]] = [
            (
                _inner(layer.get_submodule(spec.names.attention if isinstance(mixer, Paged) else spec.names.recurrent)),
                mixer,
            )
            for layer, mixer in zip(self.layers, spec.attention, strict=True)
            if mixer is not None
        ]
        obstacle = self._obstacle(wrapped, modules)
        if obstacle is not None:
            raise UnsupportedError(f"the packed pass does not work with {obstacle}")

    @property
    def routers(self) -> dict[int, nn.Module]:
        """By layer."""
        moe, names = self.spec.moe, self.spec.names
        assert moe is not None
        name = "router" if moe.beside_mlp else f"{names.moe}.{names.router}"
        return {index: layer.get_submodule(name) for index, layer in enumerate(self.layers) if moe.layers[index]}

    @property
    def media_ids(self) -> list[int]:
        ids = (getattr(self.model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return [token for token in ids if token is not None]

    def _find_head(self) -> list[nn.Module]:
        """The linear layers of which one is called. PEFT's `modules_to_save` has a copy for each adapter."""
        head = self.model.get_output_embeddings()
        copies = [head.original_module, *head.modules_to_save.values()] if hasattr(head, "modules_to_save") else [head]
        linears = [_inner(each) for each in copies]
        if not all(type(each).forward is nn.Linear.forward for each in linears):
            kind = f"{type(head).__module__}.{type(head).__name__}"
            raise UnsupportedError(f"the packed pass needs a plain head, and the model's is a {kind}")
        # TRL's only casts to fp32, and the hooks of torch and DeepSpeed gather the weight.
        forwards = [_forward_of(each) for each in linears]
        hooks = [hook for each in {head, *copies, *linears} for hook in each._forward_hooks.values()]
        if not all(_package(each).startswith(("torch.", "trl.", "deepspeed.")) for each in (*forwards, *hooks)):
            raise UnsupportedError("the packed pass forms no logits, and the head has a hook or a forward of its own")
        return linears

    def _obstacle(self, wrapped: nn.Module, modules: list[nn.Module]) -> str | None:
        training = [module for module in modules if module.training]
        noise = next((name for module in training for name in _NOISE if vars(module).get(name)), None)
        outer = modules[: modules.index(self.model) + 1]
        adapters = [settings for module in outer for settings in getattr(module, "peft_config", {}).values()]
        called = [self.body, *map(_inner, self.layers), *(module for module, _ in self.mixers)]
        obstacles = {
            "dropout, which siblings would share: set it to 0, or call model.eval()": any(
                isinstance(module, nn.Dropout) and module.p for module in training
            ),
            f"{noise}, whose noise siblings would share: set it to 0, or call model.eval()": noise,
            "layers whose forward pass is not transformers' own": not all(map(_is_transformers_own, called)),
            "a model class with its own forward pass, which would get no logits": not _package(
                type(self.model).forward
            ).startswith("transformers."),
            "torch's composable checkpoint: use gradient_checkpointing_enable or checkpoint_wrapper": any(
                _package(hook).endswith("_composable.checkpoint_activation")
                for module in modules
                for hook in module._forward_hooks.values()
            ),
            "prompt learning or activated LoRA, which depend on a token's place in its row": any(
                each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None) for each in adapters
            ),
            "a value head": any(hasattr(module, "v_head") for module in outer),
            "DataParallel, which divides a batch by its rows": isinstance(wrapped, nn.DataParallel),
            "a model that is divided among devices": len(set(getattr(self.model, "hf_device_map", {0: 0}).values())) > 1
            or (getattr(self.model, "_tp_size", None) or 1) > 1,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), None)


def _inner(module: nn.Module) -> nn.Module:
    """Inside the wrappers of checkpointing, FSDP 1 and torch.compile."""
    for name in ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"):
        if (inner := module._modules.get(name)) is not None:
            return _inner(inner)
    return module


def _is_transformers_own(module: nn.Module) -> bool:
    return _package(_forward_of(module)).startswith("transformers.")


def _forward_of(module: nn.Module) -> object:
    """Accelerate's hooks keep the forward that they wrap."""
    return vars(module).get("_old_forward", module.forward)


def _package(function: object) -> str:
    return str(getattr(function, "__module__", ""))
