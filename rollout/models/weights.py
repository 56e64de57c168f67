"""The decoder's parameters, and the one way in for new values: a named tensor is copied into its slice."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rollout import checks
from rollout.kernels.layers import Linear, Norm
from rollout.memory import new_region
from rollout.models.spec import ModelSpec
from weight_sync.manifest import Bucket, Manifest
from weight_sync.staging import copy_all
from weight_sync.survey import magnitudes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class LayerWeights(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


def some(names: Collection[str], most: int = 3) -> str:
    """A few of the names, for a message."""
    shown = sorted(names)[:most]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


class Weights:
    """Fused matrices are Hugging Face's stacked by rows, never permuted, so each name is one contiguous slice."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, tied: bool) -> None:
        self._region = new_region(device, "the weights")
        self._lay_out(spec, dtype, device)
        # The head has addresses of its own even when it is tied: an adapter on either end can untie it later.
        self._head_region = new_region(device, "the head's weights")
        self._own_head = self._head_region.take(self.embedding.shape, dtype)
        self._slices[HEAD] = self.embedding if tied else self._own_head
        self.restore()

    @property
    def head(self) -> Tensor:
        return self._slices[HEAD]

    @property
    def tied(self) -> bool:
        return self.head is self.embedding

    @property
    def names(self) -> set[str]:
        return self.distinct(self._slices)

    @property
    def mapped(self) -> int:
        return self._region.mapped + self._head_region.mapped

    @property
    def size(self) -> int:
        """Bytes, whoever holds them."""
        return self.mapped or sum(self._slices[name].nbytes for name in self.names)

    def distinct(self, names: Iterable[str], tied: bool | None = None) -> set[str]:
        """The names, with a tied head counted as the embedding."""
        names = set(names)
        return names - {HEAD} | {EMBEDDING} if HEAD in names and (self.tied if tied is None else tied) else names

    def check_manifest(self, manifest: Manifest) -> None:
        checks.known("weight", manifest.shapes, self._slices)
        for name, shape in manifest.shapes.items():
            if self._slices[name].shape != shape:
                raise ValueError(
                    f"{name} has shape {tuple(shape)}, but the model's is {tuple(self._slices[name].shape)}"
                )
        if manifest.full:
            missing = self.distinct(self._slices, manifest.tied) - self.distinct(manifest.shapes, manifest.tied)
            if missing:
                raise ValueError(f"the weights lack {some(missing)}")
        self._check_magnitudes(manifest.magnitudes)

    def measure(self, bucket: Bucket) -> dict[str, float]:
        """Each tensor's largest absolute value. Refuses one that would not be finite in the engine's dtype."""
        sizes = magnitudes(dict(bucket))
        self._check_magnitudes(sizes)
        return sizes

    def check_bucket(self, bucket: Bucket, measured: Mapping[str, float]) -> None:
        """Before any of it is written."""
        self.measure([(name, tensor) for name, tensor in bucket if name not in measured])

    def write(self, bucket: Bucket) -> None:
        """Returns when the values have been copied."""
        copy_all([self._slices[name] for name, _ in bucket], [tensor for _, tensor in bucket])
        self._synchronize()

    def set_tied(self, tied: bool) -> None:
        """An untied head is undefined until it is written."""
        if tied:
            self._head_region.discard()
        else:
            self._head_region.map()
        self._slices[HEAD] = self.embedding if tied else self._own_head

    def randomize(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name in sorted(self.names):
            if name.endswith("norm.weight"):
                self._slices[name].fill_(1)
            else:
                self._slices[name].normal_(0, 0.02, generator=generator)
        self._synchronize()

    def release(self, keep: bool) -> int:
        regions = (self._region, self._head_region)
        if not keep:
            return sum(region.discard() for region in regions)
        try:
            return sum(region.park() for region in regions)
        except Exception:
            self.restore()
            raise

    def close(self) -> None:
        self._region.close()
        self._head_region.close()

    def restore(self) -> None:
        """Map the memory, whole or not at all, and bring back what was parked."""
        before = self._region.mapped
        self._region.map()
        if not self.tied:
            try:
                self._head_region.map()
            except Exception:
                self._region.unmap(down_to=before)
                raise
            self._head_region.restore()
        self._region.restore()

    def read(self, name: str) -> Tensor:
        checks.known("weight", [name], self._slices)
        return self._readable(self._slices[name])

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self._slices):
            digest.update(name.encode())
            digest.update(self.read(name).cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _readable(self, tensor: Tensor) -> Tensor:
        return (self._head_region if tensor is self._own_head else self._region).readable(tensor)

    def _check_magnitudes(self, sizes: Mapping[str, float]) -> None:
        largest = torch.finfo(self.dtype).max
        for name, size in sizes.items():
            if size > largest:
                raise ValueError(f"{name} holds a value too large for {self.dtype}")

    def _lay_out(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        """All but the head."""
        self._spec, self.dtype, self.device = spec, dtype, device
        self._slices: dict[str, Tensor] = {}
        self.embedding = self._stack({EMBEDDING: (spec.vocab_size, spec.hidden_size)})
        self.layers = [self._layer(f"model.layers.{index}") for index in range(len(spec.layers))]
        self.norm = self._norm("model.norm", spec.hidden_size)

    def _allocate(self, shapes: Mapping[str, tuple[int, ...]]) -> Tensor:
        """Memory for these tensors, stacked by rows."""
        first, *_ = shapes.values()
        return self._region.take((sum(shape[0] for shape in shapes.values()), *first[1:]), self.dtype)

    def _stack(self, shapes: Mapping[str, tuple[int, ...]]) -> Tensor:
        whole = self._allocate(shapes)
        parts = whole.split([shape[0] for shape in shapes.values()]) if len(shapes) > 1 else [whole]
        self._slices.update(zip(shapes, parts, strict=True))
        return whole

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._stack({f"{name}.weight": (size,)}), self._spec.norm_eps)

    def _linear(self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        def stacked(kind: str, *rest: int) -> Tensor:
            return self._stack({f"{prefix}.{name}.{kind}": (rows, *rest) for name, rows in outputs.items()})

        return Linear(stacked("weight", inputs), stacked("bias") if bias else None)

    def _layer(self, prefix: str) -> LayerWeights:
        spec, attention, mlp = self._spec, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.heads * spec.dim, spec.kv_heads * spec.dim
        qk_norms = None
        if spec.qk_norm:
            qk_norms = self._norm(f"{attention}.q_norm", spec.dim), self._norm(f"{attention}.k_norm", spec.dim)
        return LayerWeights(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._linear(attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, spec.qkv_bias),
            qk_norms=qk_norms,
            output=self._linear(attention, {"o_proj": hidden}, queries, spec.output_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=self._linear(mlp, {"gate_proj": inner, "up_proj": inner}, hidden, spec.mlp_bias),
            down=self._linear(mlp, {"down_proj": hidden}, inner, spec.mlp_bias),
        )
