"""Checked options, and Hydra's configs and overrides."""
