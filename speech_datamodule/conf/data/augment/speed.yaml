# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
speed:
  _target_: speech_datamodule.Speed
  factors: null
