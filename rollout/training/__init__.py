"""The trainer's pass: logprobs with gradients from the user's own model, over a batch's distinct tokens."""
