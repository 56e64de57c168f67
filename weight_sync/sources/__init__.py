"""From a trainer's model, plain or under PEFT, FSDP or ZeRO, to a manifest and named tensors."""
