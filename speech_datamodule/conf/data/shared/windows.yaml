windows:
  seconds: auto
  overlap_seconds: 0
