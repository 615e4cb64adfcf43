"""What `PredictionWriter` does, apart from following a Trainer."""
