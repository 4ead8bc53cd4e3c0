"""Finding a bad value, and saying so. Only `torch/` imports torch."""
