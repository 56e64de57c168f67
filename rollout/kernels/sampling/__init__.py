"""Top-k, top-p and min-p, and the Gumbel-max draw."""
