mixing:
  alpha: 1.0
  by: language
  weights: {}
  epoch_hours: null
  schedule: []
