"""Finds a split's files, tells their format, and reads them as a table."""
