# scripts/make_reference.py writes this file from the typed config. Do not edit it.
_recursive_: false
_convert_: all
root: null
train: null
val: null
test: null
predict: null
seed: 0
seed_model: false
extras: []
on_error: raise
bad_rows:
  max_share: 0.05
  always_allowed: 20
  retries: 3
on_change: raise
handle_signals: true
loader:
  num_workers: null
  prefetch_factor: 2
  persistent_workers: true
  pin_memory: null
  multiprocessing_context: null
  rank: null
  world_size: null
cache_dir: null
