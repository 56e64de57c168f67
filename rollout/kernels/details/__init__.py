"""One pass over a line of logits, for its entropy, its normaliser, and where its top tokens are."""
