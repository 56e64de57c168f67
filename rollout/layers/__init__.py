"""What a model is assembled from: the table of its parameters, cache specs, RoPE and LoRA."""
