"""The generic path's last check at load: the running engine against the model's own forward pass."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollout.common import details
from rollout.common.request import Prompt, PromptLogprobs, Request, Sample
from rollout.common.sampling_params import SamplingParams
from rollout.core import waiting
from rollout.core.loop import Loop
from rollout.errors import SampleError
from rollout.models.hosted import IMPLEMENTATION
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec
from rollout.scheduler.scheduler import Counters

_LENGTHS, _DRAWN = (5, 21, 9, 12, 7), 3
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}  # of the spread of what is compared


def verify(spec: ModelSpec, weights: Weights, loop: Loop, context: int) -> None:
    """Several prompts share a step, so that no token's index in it is its position, and then they decode."""
    request = Request()
    generates = spec.task == "generate"
    chance = np.random.default_rng(0)
    drawn = min(_DRAWN, context // 2) * generates
    usable = np.setdiff1d(np.arange(spec.vocab_size, dtype=np.int32), _special_ids(spec))
    for index, length in enumerate(_LENGTHS):
        ids = chance.choice(usable, min(length, context - drawn))
        prompt = Prompt(
            ids, SamplingParams(), (), scores=PromptLogprobs(0) if generates else None, pooled=not generates
        )
        request.samples.append(Sample(request, index, prompt, drawn, seed=index))
    try:
        waiting.wait(loop, request)
    except (SampleError, RuntimeError) as error:
        raise ValueError(f"{spec.class_name} cannot be served, because it fails on some tokens: {error!r}") from error
    with loop.exclusive(), torch.inference_mode(), torch.autocast(weights.device.type, enabled=False):
        assert weights.hosted is not None
        weights.hosted.use_attention("eager")
        gaps = torch.cat([_gaps(spec, weights, sample) for sample in request.samples[1:]])
        weights.hosted.use_attention(IMPLEMENTATION)
        for replica in loop.replicas:
            replica.free_memory()
            replica.scheduler.counters = Counters()
    # Not the largest: in 16 bits, rounding may send a token to another expert.
    precision = _precision(weights)
    gap = float(gaps.quantile(0.5 if precision.itemsize == 2 else 0.9))
    if not gap <= _TOLERANCE[precision]:
        raise ValueError(
            f"{spec.class_name} cannot be served, because with our attention and cache its results differ from those "
            f"of its own forward pass, by {gap:.2g} of their spread"
        )


def _precision(weights: Weights) -> torch.dtype:
    """Trainers turn TF32 on for the whole process, and it multiplies with the digits of float16."""
    if weights.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return torch.float16 if weights.dtype == torch.float32 else weights.dtype
    return weights.dtype


def _special_ids(spec: ModelSpec) -> list[int]:
    settings = {**spec.config.to_dict(), **spec.text.to_dict()}
    return [value for name, value in settings.items() if "token_i" in name and isinstance(value, int)]


def _gaps(spec: ModelSpec, weights: Weights, sample: Sample) -> Tensor:
    assert weights.hosted is not None
    ids = torch.tensor(sample.tokens(), dtype=torch.int64, device=weights.device)
    output = weights.hosted.model(input_ids=ids[None], use_cache=False)
    if sample.prompt.scores is not None:
        logits = output.logits[0, :-1].float()
        ours = [*map(details.logprob, sample.prompt.scores.details), *sample.logprobs]
        theirs = logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]
        spread = logits.std(1)
        rounding = logits.abs().amax(1) * torch.finfo(weights.dtype).eps / 2  # GPT-2's logits all lie near -100
    else:
        ours = sample.pooled or []
        scorer = weights.scorer
        rounding = ids.new_zeros(())
        if "logits" in output:
            theirs = output.logits[0].float()
        else:
            theirs = output.last_hidden_state[0, -1].float()
            if scorer is not None and scorer.bias is not None:
                theirs = functional.linear(theirs, scorer.weight.float(), scorer.bias.float())
        # A score may be near zero by chance. The hidden states that it is made of are normed to about one.
        spread = theirs.abs().mean() + (0 if scorer is None else scorer.weight.float().norm(dim=1))
    distance = (theirs.new_tensor(ours) - theirs).abs()
    return ((distance - rounding).clamp(min=0) / (spread + 1e-3)).cpu()
