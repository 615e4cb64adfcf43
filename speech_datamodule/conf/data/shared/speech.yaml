on_leak: raise
allow_commands: false
audio_root: null
n_frames_unit: auto

manifest:
  format: auto
  columns: null
  ignore: []
  quoting: auto
  kaldi_source: auto
  lhotse_source: auto

remote:
  storage_options: {}
  credentials_for: []
  concurrency: 32
  cache_gigabytes: null
  max_wait_seconds: 600.0
