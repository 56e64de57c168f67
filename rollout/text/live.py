"""Finds the tokenizer of a live model, in the folders that it may have come from.

A model remembers only the name that it was loaded by: not the revision or the subfolder, nor what was done to its
tokenizer. So each folder that the name may mean is compared with the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from rollout.common import checks
from rollout.text.saved import SavedTokenizers, usage_difference, vocabulary_difference
from rollout.weights.folder import ModelFolder
from rollout.weights.hub import Hub, local_folder
from rollout.weights.origin import ROUNDING, readable_folders
from weight_sync.sources.model import ModelSource

SearchPath = list[Path]  # the model's folder and then, if that is a subfolder, the one around it

PASS_TOKENIZER = "pass the model's tokenizer as tokenizer=, or skip_tokenizer_init=True to use only token ids"
_ROWS, _COLUMNS = 256, 64  # the corner of the embedding that is compared
_RELATED = 0.3  # training leaves the cosine of two corners near 1, and that of unrelated models is near 0
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class TokenizerFinder:
    """Finds a live model's tokenizer and folders by what it notes of the model, which it does not keep alive."""

    def __init__(self, source: ModelSource, hub: Hub) -> None:
        model = source.model
        embedding = source.read().tensors[source.embedding_name]
        self._hub = hub
        self._name: str = model.name_or_path
        self._commit = getattr(model.config, "_commit_hash", None)  # which older releases of transformers keep
        self._vocab_size = embedding.shape[0]
        self._config = model.config.to_dict()
        generation = getattr(model, "generation_config", None)
        self._generation = {name: getattr(generation, name, None) for name in _SPECIAL_IDS}
        self._embedding_suffix = "." + ".".join(source.embedding_name.split(".")[-2:])  # of that name, under any prefix
        # Only transformers' loader sets this. A model that was made from a configuration has a name too.
        was_loaded = hasattr(model, "_weight_conversions")
        self._corner = None
        if was_loaded and isinstance(embedding, torch.Tensor):
            self._corner = embedding.detach()[:_ROWS, :_COLUMNS].to("cpu", torch.float32, copy=True)

    def find_tokenizer(self, saved: SavedTokenizers) -> tuple[Path, Any] | None:
        """None if none was saved with it. The engine then takes token ids, and says so when it is given text."""
        matching, refusals = [], []
        for search_path in self.search_paths():
            found = saved.first(search_path)
            if found is None:
                continue
            folder, tokenizer = found
            signs = (self._mismatch(each, tokenizer) for each in readable_folders({search_path[0], folder}))
            sign = next(filter(None, signs), None)
            if sign is None:
                matching.append(found)
            else:
                refusals.append(f"the tokenizer in {folder} may not be the model's, because {sign}: {PASS_TOKENIZER}")
        if refusals and not matching:
            raise ValueError(refusals[0])
        for other in matching[1:]:
            _check_same(*matching[0], *other)
        return matching[0] if matching else None

    def search_paths(self) -> list[SearchPath]:
        """Empty if the model has outlived its folder."""
        roots = self._hub.local_copies(self._name, self._commit)
        if not roots:
            with suppress(ValueError):
                return [[self._hub.find_folder(self._name, weights=False, revision=self._commit)]]
        whole = [[root] for root in roots]
        inner = [[config.parent, root] for root in roots for config in sorted(root.glob("*/config.json"))]
        unchanged = [search_path for search_path in (*whole, *inner) if self._is_unchanged(search_path[0])]
        # The cache also has revisions of which only the small files were fetched.
        with_weights = [[root] for root in roots if any(root.glob("*.safetensors")) or any(root.glob("*.bin"))]
        return [self._with_small_files(search_path) for search_path in unchanged or with_weights or whole]

    def _mismatch(self, folder: ModelFolder, tokenizer: Any) -> str | None:
        """A sign that the tokenizer, which was saved with the model in `folder`, is not that of this one."""
        saved_size = _language_settings(folder.config).get("vocab_size", self._vocab_size)
        if self._vocab_size not in (saved_size, len(tokenizer)):
            return f"its embedding has been resized from {saved_size} to {self._vocab_size} tokens"
        corners = self._corners(folder)
        if corners is not None and abs(torch.cosine_similarity(*corners, dim=0)) < _RELATED:
            return "its embedding is unrelated to the one that is saved there now"
        for name in _SPECIAL_IDS:
            saved = _ids(name, folder.config, folder.generation_config, {name: getattr(tokenizer, name)})
            new = {token for token in _ids(name, self._config, self._generation) - saved if token >= len(tokenizer)}
            # Padding is often set to another token of the same tokenizer, and an id that is not saved gets a default.
            if name != "pad_token_id" and name in _language_settings(folder.config):
                new |= _ids(name, self._config) - saved
            if new:
                return f"its {name} has been changed to {min(new)}"
        return None

    def _with_small_files(self, search_path: SearchPath) -> SearchPath:
        """Loading a model from the hub does not fetch its tokenizer."""
        if local_folder(self._name) is None:
            with suppress(ValueError):
                root = self._hub.find_folder(self._name, weights=False, revision=search_path[-1].name)
                return [root / path.relative_to(search_path[-1]) for path in search_path]
        return search_path

    def _is_unchanged(self, path: Path) -> bool:
        readable = readable_folders([path])
        corners = self._corners(readable[0]) if readable else None
        return corners is not None and torch.allclose(*corners, rtol=ROUNDING, atol=1e-7)

    def _corners(self, folder: ModelFolder) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The model's and the folder's, flat and of one length. None if they cannot be compared."""
        if self._corner is None:
            return None
        try:
            shapes = folder.stored_shapes
        except ValueError:
            return None
        matrices = [name for name, shape in shapes.items() if len(shape) == 2]
        names = [name for name in matrices if f".{name}".endswith(self._embedding_suffix)]
        if len(names) != 1:
            return None
        rows, columns = map(min, self._corner.shape, shapes[names[0]])
        saved = folder.stored_part(names[0], (slice(rows), slice(columns)))
        return self._corner[:rows, :columns].flatten(), saved.float().flatten()


def _check_same(folder: Path, tokenizer: Any, other_folder: Path, other: Any) -> None:
    for pair in () if other is tokenizer else ((tokenizer, other), (other, tokenizer)):
        difference = vocabulary_difference(*pair) or usage_difference(*pair)
        if difference is not None:
            raise ValueError(
                f"the model may have come from {folder} or from {other_folder}, "
                f"whose tokenizers differ in {difference}: {PASS_TOKENIZER}"
            )


def _language_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **checks.mapping("text_config", config.get("text_config") or {})}


def _ids(name: str, *configs: Mapping[str, Any]) -> set[int]:
    """All that any of them gives for this setting."""
    values: list[Any] = [each.get(name) for config in configs for each in (config, _language_settings(config))]
    listed = [value if checks.is_listing(value) else [value] for value in values]
    return {token for tokens in listed for token in tokens if isinstance(token, int)}
