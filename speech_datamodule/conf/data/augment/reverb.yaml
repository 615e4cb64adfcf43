# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
reverb:
  _target_: speech_datamodule.Reverb
  manifest: null
  min_rt60: null
  max_rt60: null
  probability: null
