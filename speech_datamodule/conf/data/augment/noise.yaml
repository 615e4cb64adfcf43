# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
noise:
  _target_: speech_datamodule.Noise
  manifest: null
  min_snr: null
  max_snr: null
  probability: null
  min_count: null
  max_count: null
