"""Timed segments: from files and cells to the rows that they belong to."""
