"""Multi-LoRA: shrink and expand, for a batch whose tokens have different adapters."""
