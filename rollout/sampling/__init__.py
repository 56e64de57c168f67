"""What only some samples need around the draw: adjusted logits before it, and details after it."""
