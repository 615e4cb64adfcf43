# scripts/make_reference.py writes this file from the typed config. Do not edit it.
mixing:
  alpha: 1.0
  by: language
  unit: auto
  weights: {}
  epoch_hours: null
  schedule: []
