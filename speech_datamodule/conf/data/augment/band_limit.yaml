# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
band_limit:
  _target_: speech_datamodule.BandLimit
  low_hz: null
  high_hz: null
  probability: null
