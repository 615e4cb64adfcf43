# The DataModule makes its own components, so that its errors reach you unwrapped.
_recursive_: false
_convert_: all

root: null
train: null
val: null
test: null
predict: null
seed: 0
seed_model: false
cache_dir: null
extras: []
on_error: raise
on_change: raise
handle_signals: true

loader:
  num_workers: null
  prefetch_factor: 2
  persistent_workers: true
  pin_memory: null
  multiprocessing_context: null

bad_rows:
  max_share: 0.05
  always_allowed: 20
  retries: 3
