"""`token_logprobs`. docs/training.md is the manual."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout.common import checks
from rollout.errors import UnsupportedError
from rollout.training.attention import no_mask, patch_attention
from rollout.training.batch import Batch, read_batch
from rollout.training.exact import ExactPass, check_exact
from rollout.training.fusions import patch_fusions
from rollout.training.head import FusedHead, HeadResult, Substitute
from rollout.training.patches import Patches
from rollout.training.policy import Policy
from rollout.training.recurrence import patch_recurrence
from rollout.training.routing import Routers


def token_logprobs(
    model: nn.Module,
    prompt_ids: Sequence[Sequence[int]],
    completion_ids: Sequence[Sequence[int]],
    temperature: float = 1.0,
    return_entropy: bool = False,
    exact: bool = False,
    *,
    candidates: Any = None,
    routed_experts: Any = None,
    return_aux_loss: bool = False,
    fp32_head: bool = False,
) -> Any:
    """The model's logprobs of the completions, with gradients: float32 [samples, longest completion], 0 in the padding.

    A prefix that samples share is computed once. `model` is what the trainer would call, with its wrappers.
    `candidates` and `routed_experts` are those of a `Rollouts`. With `return_entropy` or `return_aux_loss`, the result
    is a tuple, in that order. Raises `UnsupportedError` for a model whose own pass would give something else.
    """
    temperature = checks.number("temperature", temperature, 0, 1e30, above=True)
    flags = {
        "return_entropy": return_entropy,
        "exact": exact,
        "return_aux_loss": return_aux_loss,
        "fp32_head": fp32_head,
    }
    for name, flag in flags.items():
        checks.flag(name, flag)
    policy = Policy(model)
    if return_aux_loss and policy.spec.moe is None:
        raise UnsupportedError("return_aux_loss needs a model with experts")
    if exact:
        check_exact(policy.spec)
    batch = read_batch(
        prompt_ids, completion_ids, candidates, routed_experts, policy.spec, policy.device, return_aux_loss
    )
    if np.isin(batch.packing.ids, policy.media_ids).any():
        raise UnsupportedError(
            "the packed pass reads no images, video or audio, and a sample holds one of their tokens"
        )

    head = FusedHead(batch, policy.spec.scales, temperature, fp32_head)
    if exact:
        result, aux_loss = _exactly(model, policy, batch, head, temperature, fp32_head, return_entropy), None
    else:
        result, aux_loss = _forward(model, policy, batch, head, (), return_aux_loss)
    logprobs, entropy = (each.new_zeros(batch.mask.shape).masked_scatter(batch.mask, each) for each in result)
    extras = [*[entropy] * return_entropy, *[aux_loss] * return_aux_loss]
    return (logprobs, *extras) if extras else logprobs


def _forward(
    model: nn.Module,
    policy: Policy,
    batch: Batch,
    head: FusedHead,
    hidden_states: Sequence[Tensor],
    want_aux_loss: bool,
) -> tuple[HeadResult, Tensor | None]:
    """Through the outermost wrapper, so that its autocast, gathers and reductions all take place.

    `hidden_states`, if any, replace the values of the layers' outputs.
    """
    packing, patches = batch.packing, Patches(model)
    patch_attention(patches, policy, packing)
    patch_recurrence(patches, policy, packing)
    patch_fusions(patches, policy)
    routers = Routers(patches, policy, packing) if want_aux_loss or packing.routes is not None else None
    for linear in policy.head:
        patches.set(linear, "forward", partial(head.forward, linear))
    for layer, values in zip(policy.layers, hidden_states, strict=False):
        patches.after(layer, partial(_substitute, values[None]))
    ids, positions = (torch.from_numpy(each)[None].to(policy.device) for each in (packing.ids, packing.positions))
    options = (
        {"output_router_logits": False}
        if getattr(policy.model.config.get_text_config(), "output_router_logits", False)
        else {}
    )
    with patches.applied():
        output = model(
            input_ids=ids, position_ids=positions, attention_mask=no_mask(policy.device), use_cache=False, **options
        )
    if not head.was_called:
        raise UnsupportedError("the model's forward pass does not call its head")
    logits = output[0] if isinstance(output, tuple) else output.logits
    return head.take(logits), None if routers is None else routers.finish(want_aux_loss)


def _substitute(values: Tensor, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    substituted: Tensor = Substitute.apply(output, values, True)
    return substituted


def _exactly(
    model: nn.Module,
    policy: Policy,
    batch: Batch,
    head: FusedHead,
    temperature: float,
    fp32_head: bool,
    want_entropy: bool,
) -> HeadResult:
    """The values are the engine's. The gradient is that of the model's own layers, each at the engine's input."""
    engine = ExactPass(model, policy.spec, policy.device, fp32_head)
    needs_model = want_entropy or torch.is_grad_enabled()
    logprobs = engine.run(batch, temperature, keep_layers=needs_model)
    if not needs_model:
        return HeadResult(logprobs, logprobs)
    own, _ = _forward(model, policy, batch, head, engine.hidden_states, want_aux_loss=False)
    if head.dtype != engine.dtype:
        raise ValueError(
            f"the model computes in {head.dtype} and exact=True in {engine.dtype}: call it under "
            f"torch.autocast({policy.device.type!r}, {head.dtype})"
        )
    return own._replace(logprobs=Substitute.apply(own.logprobs, logprobs, True))
