"""Text is a view of token ids: how prompts become ids, and how ids are read back."""
