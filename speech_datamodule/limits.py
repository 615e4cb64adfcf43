"""The largest inputs that are accepted. Each is checked before anything of that size is allocated."""

MAX_LINE_BYTES = 1 << 20
MAX_CLIP_SECONDS = 6 * 3600
MAX_ARRAY_BYTES = 1 << 32
# An epoch may have this many draws, or this many for each of its rows if that is more.
MAX_DRAWS = 10_000_000
MAX_DRAWS_PER_ROW = 30
