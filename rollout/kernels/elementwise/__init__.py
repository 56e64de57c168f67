"""RoPE and the gated activation for the trainer's pass, forward and backward."""
