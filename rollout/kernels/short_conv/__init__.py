"""A short causal convolution, of each channel by itself."""
