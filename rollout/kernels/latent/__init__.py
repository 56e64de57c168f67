"""Multi-head latent attention (MLA), before and after the attention itself."""
