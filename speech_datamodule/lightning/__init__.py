"""The DataModule base class, and all that follows a Trainer."""
