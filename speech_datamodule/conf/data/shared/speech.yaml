# scripts/make_reference.py writes this file from the typed config. Do not edit it.
manifest:
  format: auto
  columns: null
  ignore: []
  quoting: auto
  kaldi_source: auto
  lhotse_source: auto
n_frames_unit: auto
audio_root: null
allow_commands: false
remote:
  storage_options: {}
  credentials_for: []
  concurrency: 32
  cache_gigabytes: null
  max_wait_seconds: 600.0
on_leak: raise
