"""Finding manifests and files, and reading a row's audio."""
