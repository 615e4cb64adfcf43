# scripts/make_reference.py writes this file from the typed config. Do not edit it.
windows:
  seconds: auto
  overlap_seconds: 0.0
  search_seconds: 0.0
  train: null
