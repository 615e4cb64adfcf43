"""A reader for each tool's manifests."""
