# scripts/make_reference.py writes this file from the typed config. Do not edit it.
batching:
  max_seconds: 200.0
  max_rows: null
  max_tokens: null
  max_joint_size: null
  packed: false
  fixed_length: false
  order: bucketed
  row_multiple: null
  pad_to_multiple: null
  pad_to_seconds: null
  quadratic_seconds: null
  token_groups: null
  batches_per_step: null
  balance_ranks: false
  costliest_first: false
filter:
  min_seconds: null
  max_seconds: null
  max_tokens: null
  ctc_subsampling: null
  unknown_tokens: refuse
  exclude: null
