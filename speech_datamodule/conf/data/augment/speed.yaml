# scripts/make_reference.py writes this file from the typed config. Do not edit it.
speed:
  _target_: speech_datamodule.Speed
  factors: null
