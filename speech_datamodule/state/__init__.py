"""What a checkpoint holds, and how two states are compared."""
