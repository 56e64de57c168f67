"""Sets of tokens as uint8 [lines, bytes], with a bit for each token id, lowest first."""
