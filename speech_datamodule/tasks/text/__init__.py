"""Language models and text translation."""
