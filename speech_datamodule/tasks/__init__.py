"""One folder for each DataModule, with its task and its batch."""
