"""Finds out, by running it, what a model on the generic path asks of attention, and whether that is all it mixes."""

from __future__ import annotations

import logging
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rollout.layers.cache_spec import KVCacheSpec
from rollout.models.capturable import why_not_capturable
from rollout.models.generic import Probed, attending, attention_function, bind_head, choices
from rollout.models.generic_fusions import find_fusions
from rollout.models.hosted import IMPLEMENTATION, TransformersModel
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec

logger = logging.getLogger("rollout")

_IMPLEMENTATION = "rollout-probe"
_TOKENS = 7
_WIDEST = 256
_ROUNDING = 0.02
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position", "position_embeddings", "inputs_embeds", "input_ids")


def _mask_function(q_length: int, kv_length: int, mask_function: Any, **options: Any) -> Tensor:
    """A stand-in for the mask that carries its rule, which can then be asked about any position."""
    mask = torch.zeros(1, 1, q_length, kv_length, dtype=options.get("dtype"), device=options.get("device"))
    vars(mask.untyped_storage())["rule"] = mask_function  # where a view has it too
    return mask


def probe(spec: ModelSpec, weights: Weights, context: int) -> Probed:
    """Raises ValueError, with the reason, for a model that would come out wrong."""
    assert weights.hosted is not None
    for name in (IMPLEMENTATION, _IMPLEMENTATION):
        transformers.AttentionInterface.register(name, attention_function)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask_function)
    bind_head(weights)
    try:
        if getattr(spec.text, "attn_temperature_tuning", False):
            raise ValueError("it scales queries by their index in the batch, not by their position")
        probed = _probe(weights, weights.hosted, context)
        _check_positions(weights, weights.hosted, context)
        return probed._replace(capturable=_is_capturable(spec, weights, weights.hosted))
    except Exception as error:
        reason = error if type(error) is ValueError else f"its forward pass fails with our attention ({error!r})"
        raise ValueError(f"{spec.class_name} cannot be served, because {reason}") from error


def _probe(weights: Weights, hosted: TransformersModel, context: int) -> Probed:
    """One pass in which each token attends to itself alone, and all tokens but the last are NaN."""
    calls: list[KVCacheSpec] = []
    bodies: list[tuple[nn.Module, Any]] = []
    shapes: dict[nn.Module, list[int]] = {}  # the lines that each projection was called with
    count = min(_TOKENS, context)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        tensors = [name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]
        if tensors or not len(q) == len(k) == count:
            raise ValueError(f"its attention takes {tensors[0] if tensors else 'other keys than those of its tokens'}")
        calls.append(KVCacheSpec(q.shape[1], k.shape[1], max(q.shape[2], v.shape[2]), _window(mask, context, q.device)))
        return _for_each_query_head(q, v)

    def poison(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return torch.cat([torch.full_like(output[:, :-1], torch.nan), output[:, -1:]], 1)

    def watch(module: nn.Module, inputs: Any, output: Any) -> None:
        if module in hosted.projections:
            shapes.setdefault(module, []).append(output.shape[:-1].numel())
        elif getattr(output, "last_hidden_state", None) is not None:
            bodies.append((module, output))

    routed: list[tuple[nn.Module, int, Tensor | None]] = []  # each call of some experts, with its layer

    def route(layer: int, module: nn.Module, arguments: Any, options: Any) -> None:
        routed.append((module, layer, choices(arguments, options, count)))

    hosted.use_attention(_IMPLEMENTATION)
    positions = torch.arange(context - count, context, device=weights.device)[None]  # the last, which a table may lack
    with attending(hosted, attend), ExitStack() as hooks:
        hooks.enter_context(hosted.model.get_input_embeddings().register_forward_hook(poison))
        for name, module in hosted.model.named_modules():
            hooks.enter_context(module.register_forward_hook(watch))
            if layer := re.fullmatch(r"\D*\.(\d+)\.(\D*\.)?experts", name):
                hooks.enter_context(module.register_forward_pre_hook(partial(route, int(layer[1])), with_kwargs=True))
        hosted.model(input_ids=positions % len(weights.embedding), position_ids=positions, use_cache=False)
    if not calls:
        raise ValueError("it does not use transformers' attention interface")
    if not bodies:
        raise ValueError("no part of it returns a last_hidden_state")
    body, output = bodies[-1]
    if output.last_hidden_state[0, -1].isnan().any():
        raise ValueError("some of its layers mix tokens outside attention, as recurrent and convolutional ones do")
    dim = max(call.dim for call in calls)
    if dim > _WIDEST:
        raise ValueError(f"its heads are {dim} wide, and attention takes at most {_WIDEST}")
    weights.adapters.keep_only({module for module, seen in shapes.items() if set(seen) == {count}})
    experts, widths = (
        {module: layer for module, layer, _ in routed},
        {0 if ids is None else ids.shape[1] for *_, ids in routed},
    )
    # Routes can be reported if each layer has one set of experts, and every token takes as many.
    top_k = widths.pop() if len(widths) == 1 and len(set(experts.values())) == len(routed) else 0
    width = output.last_hidden_state.shape[-1]
    return Probed(tuple(calls), body, type(output), width, experts if top_k else {}, top_k, find_fusions(body))


def _is_capturable(spec: ModelSpec, weights: Weights, hosted: TransformersModel) -> bool:
    """Experts never are: transformers chooses their kernels by the number of tokens, and some of those wait."""
    if any(name.endswith("experts") for name, _ in hosted.model.named_modules()):
        logger.info("%s runs without CUDA graphs, because it has experts", spec.class_name)
        return False
    hosted.use_attention(IMPLEMENTATION)
    zeros = torch.zeros(1, 2, dtype=torch.int64, device=weights.device)
    with attending(hosted, lambda q, k, v, *_: _for_each_query_head(q, v)):
        forward = partial(hosted.model, input_ids=zeros, position_ids=zeros, use_cache=False)
        obstacle = why_not_capturable(forward, weights.device)
    if obstacle is not None:
        logger.info("%s runs without CUDA graphs, because of its %s", spec.class_name, obstacle)
    return obstacle is None


def _check_positions(weights: Weights, hosted: TransformersModel, context: int) -> None:
    """By the first layer's attention scores: in the logits, the rounding of 16 bits could hide this."""

    def scores(ids: Tensor, positions: Tensor | None) -> Tensor:
        seen = []

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
            seen.append(torch.einsum("qhd,khd->qkh", q.float(), _for_each_query_head(q, k).float()))
            return _for_each_query_head(q, v)

        with attending(hosted, attend):
            hosted.model(input_ids=ids, position_ids=positions, use_cache=False)
        return seen[0]

    order = torch.arange(min(_TOKENS, context), device=weights.device)[None]
    ids = (order + len(weights.embedding) // 2) % len(weights.embedding)  # padding, which may count apart, is at an end
    usual = scores(ids, order)
    for other, reason in (
        (scores(ids.flip(1), order.flip(1)).flip(0, 1), "it takes a token's place in the batch for its position"),
        (scores(ids, None), "it does not count positions from zero"),
    ):
        if (other - usual).norm() > _ROUNDING * usual.norm():
            raise ValueError(reason)


def _for_each_query_head(q: Tensor, shared: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _window(mask: Any, context: int, device: torch.device) -> int | None:
    """From the mask, which is what the model's own forward pass obeys: some models pass no `sliding_window`."""
    is_whole = isinstance(mask, Tensor) and mask.nbytes == mask.untyped_storage().nbytes()
    rule = getattr(mask.untyped_storage(), "rule", None) if is_whole else None
    if rule is None:
        raise ValueError("its attention is not causal" if mask is None else "it makes its own attention mask")
    zero = torch.zeros((), dtype=torch.int64, device=device)
    keys = torch.arange(context, device=device)
    queries = torch.linspace(0, context - 1, 23, device=device).round().long()[:, None].clamp(max=context - 1)
    visible = rule(zero, zero, queries, keys[None]).expand(len(queries), context)
    window = int(visible.sum(1).max())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        if (visible & (keys > queries)).any():
            raise ValueError("its attention is not causal")
        raise ValueError("its attention is neither full nor a sliding window; a shorter context_length may make it so")
    return None if window == context else window
