# scripts/make_reference.py writes this file from the typed config. Do not edit it.
gain:
  _target_: speech_datamodule.Gain
  min_db: null
  max_db: null
