"""From a work order to a batch in the trainer's process."""
