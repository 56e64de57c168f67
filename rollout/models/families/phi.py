"""Phi-3 and Phi-4."""

from rollout.models.families.family import Family, Names

PHI3 = Family(names=Names(gate_up=("gate_up_proj",)), partial_rope=True, fused_qkv=True, sliding="all")
