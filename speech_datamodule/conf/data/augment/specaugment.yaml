# Null takes the preset's value.
specaugment:
  _target_: speech_datamodule.SpecAugment
  preset: ld
  freq_masks: null
  freq_width: null
  time_masks: null
  time_width: null
  time_share: null
  total_time_share: null
  probability: null
  time_warp: null
  mask_value: null
