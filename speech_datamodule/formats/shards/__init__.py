"""Shards, each of which is indexed and cached on its own."""
