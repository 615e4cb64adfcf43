"""Audio that needs no text."""
