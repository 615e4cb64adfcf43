"""A reader for each kind of sound file. Each returns all of the audio or raises, and a span equals its slice."""
