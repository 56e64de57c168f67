"""OpenAI's routes, as views of `generate`."""
