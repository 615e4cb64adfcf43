# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
specaugment:
  _target_: speech_datamodule.SpecAugment
  preset: ld
  freq_masks: null
  freq_width: null
  time_masks: null
  time_width: null
  time_share: null
  time_warp: null
  mask_value: null
  total_time_share: null
  probability: null
