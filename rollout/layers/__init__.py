"""What a model is assembled from: parameters, linear methods, cache specs, sharding, RoPE and LoRA."""
