"""The parts of a decoder layer other than attention: projections, RMSNorm, RoPE and SwiGLU."""
