"""The adapter for Hugging Face's Trainer."""
