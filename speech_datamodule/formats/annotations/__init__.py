"""Reads files of timed annotations, which say who spoke when, and what was said."""
