"""Gated DeltaNet's token mixer: a short convolution, the gated delta rule and a gated RMSNorm."""
