"""The interface that tasks implement, and the engine that runs them. Nothing here knows about Lightning."""
