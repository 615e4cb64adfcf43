"""A task that a user has written."""
