"""The contract that tasks are written on, and the engine that runs them. Nothing here knows Lightning."""
