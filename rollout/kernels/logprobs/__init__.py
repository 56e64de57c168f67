"""What the trainer's head needs of a block of logits, forward and backward."""
