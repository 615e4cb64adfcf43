"""The loader and its position in training, for any training loop."""
