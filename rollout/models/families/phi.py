"""Phi-3 and Phi-4."""

from rollout.models.families.family import Family

PHI3 = Family(partial_rope=True, fused=("qkv_proj", "gate_up_proj"), sliding="all")
