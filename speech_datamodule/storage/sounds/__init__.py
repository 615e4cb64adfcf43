"""A reader for each kind of sound file. Each gives all of the audio or an error, and a span equals its slice."""
