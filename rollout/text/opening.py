"""Finds an engine's tokenizer and, for a model that reads media, its processor."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from rollout.common.options import EngineOptions
from rollout.models.spec import ModelSpec
from rollout.text.live import PASS_TOKENIZER, TokenizerFinder
from rollout.text.media.readers import Readers
from rollout.text.saved import SavedTokenizers, files_digest, usage_difference, vocabulary_difference
from rollout.text.tokenizer import Tokenizer
from rollout.text.vision import Vision
from rollout.weights.checkpoint import Checkpoint
from rollout.weights.hub import Hub
from weight_sync.sources.model import ModelSource


class TokenizerGuard:
    """An update from disk leaves the engine's tokenizer, so the folder's must mean the same."""

    def __init__(
        self, tokenizer: Any, chosen: bool, folders: Sequence[Path], spec: ModelSpec, options: EngineOptions
    ) -> None:
        """If the user has `chosen` the tokenizer, it stands in for whichever is in the model's own `folders`."""
        self._spec, self._options = spec, options
        self._chosen = chosen
        self._tokenizer = tokenizer
        self._template = getattr(tokenizer, "chat_template", None)
        self._accepted = None if tokenizer is None else files_digest(folders)

    def check(self, folders: Sequence[Path]) -> None:
        if self._tokenizer is None or (digest := files_digest(folders)) == self._accepted:
            return
        found = _saved_tokenizers(self._spec, self._options).first(folders)
        if found is None:
            return
        folder, theirs = found
        ours = self._tokenizer
        difference = vocabulary_difference(ours, theirs)
        if difference is None and not self._chosen and ours.chat_template == self._template:
            difference = usage_difference(ours, theirs)
        if difference is not None:
            raise ValueError(
                f"the tokenizer in {folder} differs from the engine's in {difference}, and an update changes only "
                "the weights: start an engine from that folder, or with its tokenizer"
            )
        self._accepted = digest


class Text(NamedTuple):
    tokenizer: Tokenizer | None
    vision: Vision | None
    guard: TokenizerGuard


def open_text(given: Any, source: Checkpoint | ModelSource, spec: ModelSpec, options: EngineOptions) -> Text:
    """`given` is a tokenizer, a processor, a name or None."""
    choices = {"tokenizer": given is not None, "tokenizer_path": options.tokenizer_path is not None}
    choices["skip_tokenizer_init"] = options.skip_tokenizer_init
    if sum(choices.values()) > 1:
        raise ValueError(f"{' and '.join(name for name, chosen in choices.items() if chosen)} cannot be combined")
    named = given if isinstance(given, str | os.PathLike) else options.tokenizer_path
    processor = given if hasattr(given, "image_processor") else None
    saved = _saved_tokenizers(spec, options)
    own_folders = source.folders if isinstance(source, Checkpoint) else []
    hub = Hub.of(options)
    live = TokenizerFinder(source, hub) if isinstance(source, ModelSource) and source.model.name_or_path else None

    folders, found = own_folders, None
    if named is not None:
        if not (isinstance(source, Checkpoint) and str(named) == source.name):  # which has the model's revision
            folders = [hub.find_folder(named, weights=False)]
        found = saved.first(folders)
        if found is None:
            raise ValueError(f"{str(named)!r} holds no tokenizer")
    elif given is None and not options.skip_tokenizer_init:
        found = saved.first(folders) if live is None else live.find_tokenizer(saved)
    inner = None
    if found is not None:
        folders, inner = [found[0], *folders], found[1]
    elif given is not None:
        inner = _tokenizer_of(given, processor)
    if inner is not None:
        _check_ids(inner, spec)

    def load_processor(images_only: bool) -> Any:
        if processor is not None:
            return processor
        if live is not None and not folders:
            return _load_processor([*chain.from_iterable(live.search_paths())], images_only, options)
        return _load_processor(folders, images_only, options)

    return Text(
        None if inner is None else Tokenizer(inner),
        Vision(spec, load_processor, Readers.of(options)) if spec.modalities else None,
        TokenizerGuard(inner, any(choices.values()), own_folders, spec, options),
    )


def _saved_tokenizers(spec: ModelSpec, options: EngineOptions) -> SavedTokenizers:
    return SavedTokenizers(spec.text is not spec.config, options.trust_remote_code)


def _tokenizer_of(given: Any, processor: Any) -> Any:
    tokenizer = given if processor is None else processor.tokenizer
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise ValueError(f"tokenizer must be a transformers tokenizer or processor, not a {type(given).__name__}")
    template = getattr(processor, "chat_template", None)
    if template not in (None, tokenizer.chat_template):
        tokenizer = copy.copy(tokenizer)  # the trainer's stays as it is
        tokenizer.chat_template = template
    return tokenizer


def _check_ids(tokenizer: Any, spec: ModelSpec) -> None:
    """Some models lack a few of their tokenizer's added tokens, and a prompt with one of those is refused by itself."""
    added = tokenizer.added_tokens_decoder
    last = max((index for index in tokenizer.get_vocab().values() if index not in added), default=0)
    if last >= spec.vocab_size:
        raise ValueError(
            f"the tokenizer has ids up to {last}, and the model only {spec.vocab_size} tokens: {PASS_TOKENIZER}"
        )
    if spec.task == "generate" and (tokenizer.eos_token_id or 0) >= spec.vocab_size:
        raise ValueError(
            f"the tokenizer's EOS has id {tokenizer.eos_token_id}, and the model only {spec.vocab_size} tokens, "
            "so it could never draw that: call model.resize_token_embeddings(len(tokenizer)) first"
        )


def _load_processor(folders: Sequence[Path], images_only: bool, options: EngineOptions) -> Any:
    if not folders:
        raise ValueError("the model has no folder; pass the processor as tokenizer=")
    folder = next((each for each in folders if any(each.glob("*processor_config.json"))), folders[0])
    loader = transformers.AutoImageProcessor if images_only else transformers.AutoProcessor
    return loader.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
