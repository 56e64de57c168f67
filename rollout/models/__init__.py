"""The forward pass: our own decoder for the families that it knows, and transformers' modules for the rest."""
