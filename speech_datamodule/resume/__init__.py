"""What a checkpoint holds, and how a resume is checked against it."""
