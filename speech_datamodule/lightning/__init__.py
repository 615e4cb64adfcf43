"""The DataModule base class, and the code that keeps it in step with a Trainer."""
