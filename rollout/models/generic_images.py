"""Images on the generic path. The model's own forward pass says what an image's tokens are embedded as."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from rollout.models.hosted import IMPLEMENTATION, TransformersModel

_ROUNDING = 0.02


class _Embedded(Exception):  # noqa: N818
    """Ends a forward pass whose language model is not needed."""


@contextmanager
def _embeddings(hosted: TransformersModel, visit: Callable[[Tensor], object]) -> Iterator[None]:
    """Within the block, `visit` gets the language model's input [tokens, hidden], and may change it."""

    def hook(module: Any, arguments: Any, options: dict[str, Any]) -> None:
        if options.get("inputs_embeds") is None:
            raise ValueError("its language model is given no embeddings")
        visit(options["inputs_embeds"][0])

    with hosted.model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True):
        yield


@contextmanager
def injecting(hosted: TransformersModel, lines: Tensor, features: Tensor) -> Iterator[None]:
    with _embeddings(hosted, lambda embeddings: embeddings.index_put_((lines,), features.to(embeddings.dtype))):
        yield


def image_features(hosted: TransformersModel, inputs: Mapping[str, Tensor], *, check: bool) -> Tensor:
    """[tokens, hidden], from the processor's result for an image alone.

    With `check`, raises ValueError if the image does more to the language model than fill in those embeddings.
    """
    body, seen = hosted.model.base_model, []
    lines = inputs["input_ids"][0] == hosted.model.config.image_token_id
    inputs = {name: each.to(hosted.dtype) if each.is_floating_point() else each for name, each in inputs.items()}

    def take(embeddings: Tensor) -> None:
        seen.append(embeddings[lines])
        if not check:
            raise _Embedded

    hosted.use_attention("eager")
    try:
        with _embeddings(hosted, take), suppress(_Embedded):
            whole = body(**inputs, use_cache=False).last_hidden_state
        if check:
            with injecting(hosted, lines, seen[0]):
                ours = body(input_ids=inputs["input_ids"], use_cache=False).last_hidden_state
            if (ours - whole).float().norm() > _ROUNDING * whole.float().norm():
                raise ValueError(
                    "on transformers' modules an image can only stand for some tokens' embeddings, and in this model "
                    "it also changes their positions, their mask or later layers"
                )
    finally:
        hosted.use_attention(IMPLEMENTATION)
    return seen[0]
