"""The generic path: transformers' own modules over a flat list of tokens, with our attention and our cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.attention import Attention
from rollout.common.step import BatchLimits
from rollout.kernels import Kernels
from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.cache_spec import KVCacheSpec
from rollout.memory import Region
from rollout.models.generic_fusions import Fusions, fusing
from rollout.models.generic_images import injecting
from rollout.models.hosted import IMPLEMENTATION, TransformersModel, parameter
from rollout.models.network import ImageTokens
from rollout.models.parameters import Weights

_HEAD_LINES = 256  # at a time, because a graph keeps its temporaries for good

# (queries [T, heads, dim], keys, values, the mask, the model's options) -> [T, heads, the values' dim]
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


def attention_function(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any) -> Any:
    """What transformers calls. The registry is global, so the engine is found on the module, which is its own."""
    attend: Attend = module.rollout_attention[0]  # type: ignore[assignment,index]
    mask = mask or (options.pop("attention_mask", None),)
    if len(q) != 1:
        raise ValueError("it regroups its tokens before attention")
    return attend(q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1), mask[0], options)[None], None


@contextmanager
def attending(hosted: TransformersModel, attend: Attend) -> Iterator[None]:
    """Within the block, the model's attention is this."""
    if "rollout_attention" not in vars(hosted.model):
        shared: list[Attend] = []
        for module in hosted.model.modules():
            vars(module)["rollout_attention"] = shared
    hosted.model.rollout_attention[:] = [attend]
    try:
        yield
    finally:
        hosted.model.rollout_attention.clear()


def bind_head(weights: Weights) -> None:
    """An update may have tied or untied it."""
    if weights.hosted is not None and weights.head is not None:
        weights.hosted.head.weight = parameter(weights.head)


class Probed(NamedTuple):
    attention: tuple[KVCacheSpec, ...]  # by layer
    body: nn.Module  # from token ids to the last hidden states
    output: type  # of that
    width: int  # of those
    experts: Mapping[nn.Module, int]  # the modules that are told each token's experts, with their layers
    top_k: int
    fusions: Fusions
    capturable: bool = False


def choices(arguments: Sequence[Any], options: Mapping[str, Any], count: int) -> Tensor | None:
    """From the arguments of an experts' module: ids and weights, each [count, K]. Gives the ids, weightiest first."""
    tensors = [each for each in (*arguments[1:], *options.values()) if isinstance(each, Tensor) and each.ndim == 2]
    ids, weights = ([each for each in tensors if each.is_floating_point() == real] for real in (False, True))
    if len(ids) != 1 or len(ids[0]) != count or not weights or weights[-1].shape != ids[0].shape:
        return None
    return ids[0].gather(1, weights[-1].argsort(dim=1, descending=True, stable=True))


class GenericDecoder:
    routes: Tensor | None = None

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        limits: BatchLimits,
        region: Region,
        tables: RowTables,
        caches: Sequence[Tensor],
        lora_blocks: LoRABlocks,
        probed: Probed,
    ) -> None:
        assert weights.hosted is not None
        self._weights = weights
        self._hosted = weights.hosted
        self._kernels = kernels
        self._probed = probed
        self._tables = tables
        self._caches = caches
        self._lora_blocks = lora_blocks
        self.work = 0 if probed.capturable else None
        self._window_slots = region.take((limits.tokens,), torch.int32) if limits.window_table else None
        self.hidden = region.take((limits.tokens, probed.width), weights.dtype)
        self._embedded = region.take((limits.tokens, weights.embedding.shape[1]), weights.dtype)
        shapes = dict.fromkeys(spec.qkv_shape for spec in probed.attention)
        self._qkv = {shape: region.take((limits.tokens, *shape), weights.dtype) for shape in shapes}
        if probed.experts:
            layers = weights.spec.text.num_hidden_layers
            self.routes = region.take((layers, limits.tokens, probed.top_k), torch.int32)
        self._hosted.use_attention(IMPLEMENTATION)

    def forward(
        self, tokens: StepTokens, attention: Attention | None, use_lora: bool, images: ImageTokens | None
    ) -> None:
        """Without `attention`, tokens are not mixed, which serves to compile the other kernels."""
        count = len(tokens.rows)
        # For positions.
        self._kernels.embedding.embed(self._tables, tokens, self._weights.embedding, self._embedded[:count])
        if attention is not None:
            attention.begin(tokens)
        positions, live = tokens.positions.clamp(min=0).long(), tokens.positions >= 0
        ids = self._tables.tokens[tokens.rows.long(), positions].long() * live
        window_slots = tokens.slots
        if self._window_slots is not None:
            window_slots = self._window_slots[:count]
            self._kernels.embedding.window_slots(self._tables, tokens, window_slots)
        attend = partial(self._attend, attention, iter(range(len(self._caches))), tokens.slots, window_slots)
        with attending(self._hosted, attend), fusing(self._probed.fusions, self._kernels), ExitStack() as hooks:
            for module, place in self._weights.adapters.layout.places.items() if use_lora else ():
                assert isinstance(module, nn.Module)
                hooks.enter_context(
                    module.register_forward_hook(partial(self._adapt, LoRAArgs(self._lora_blocks, place)))
                )
            for module, layer in self._probed.experts.items():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._record, layer, count), with_kwargs=True)
                )
            if images is not None:
                hooks.enter_context(injecting(self._hosted, images.lines, images.features[0]))
            output = self._probed.body(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        self.hidden[:count] = output.last_hidden_state[0]

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """By the model's own forward, which may scale or cap them, with its body answering from `hidden`."""
        body, out = self._probed.body, out[: len(hidden)]
        bind_head(self._weights)
        try:
            for lines, logits in zip(hidden.split(_HEAD_LINES), out.split(_HEAD_LINES), strict=True):
                vars(body)["forward"] = partial(self._answer, lines)
                ids = torch.zeros(1, len(lines), dtype=torch.int64, device=lines.device)
                logits.copy_(self._hosted.model(input_ids=ids, use_cache=False).logits[0])
        finally:
            del vars(body)["forward"]
        return out

    def final(self, hidden: Tensor) -> Tensor:
        return hidden

    def warm_up(self, tokens: StepTokens, use_lora: bool) -> None:
        if not use_lora:  # the runner's own steps, at each power of two, compile all else
            return
        tokens.rows.fill_(self._tables.rows - 1)  # which has always finished
        for count in sorted({min(1 << power, self._tables.rows, len(tokens.rows)) for power in range(14)}):
            self.forward(tokens.first(count), None, use_lora, None)

    def reset(self) -> None:
        if self.routes is not None:
            self.routes.fill_(-1)  # dense layers leave theirs so

    def _answer(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        return self._probed.output(last_hidden_state=hidden[None])

    def _record(self, layer: int, count: int, module: nn.Module, arguments: Any, options: Any) -> None:
        chosen = choices(arguments, options, count)
        assert self.routes is not None
        assert chosen is not None
        self.routes[layer, :count] = chosen

    def _attend(
        self,
        attention: Attention | None,
        layers: Iterator[int],
        slots: Tensor,
        window_slots: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> Tensor:
        layer = next(layers)
        spec, (count, heads, width) = self._probed.attention[layer], q.shape
        qkv = self._qkv[spec.qkv_shape][:count]
        self._kernels.embedding.store_kv(q, k, v, qkv, self._caches[layer], window_slots if spec.window else slots)
        scale = options.get("scaling") or width**-0.5
        scale = None if math.isclose(scale, qkv.shape[2] ** -0.5) else float(scale)
        out = qkv.new_empty(count, heads, spec.dim)
        if attention is None:
            out.zero_()
        else:
            attention.attend(layer, qkv, out, ScoreMod(scale, float(options.get("softcap") or 0), options.get("s_aux")))
        return out[..., : v.shape[2]].to(q.dtype).contiguous()

    def _adapt(self, lora_args: LoRAArgs, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        x = inputs[0].reshape(-1, lora_args.place.inputs).contiguous()
        self._kernels.lora.add(x, lora_args, output.view(len(x), -1))
