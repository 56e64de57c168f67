"""Draft tokens for speculative decoding, by n-gram lookup."""
