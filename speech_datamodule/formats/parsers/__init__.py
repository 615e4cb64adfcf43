"""Turns files into cells and records, whichever tool wrote them."""
