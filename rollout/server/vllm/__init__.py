"""vLLM's protocol, as far as RL trainers and environment libraries speak it."""
