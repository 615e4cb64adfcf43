# scripts/make_reference.py writes this file from the typed config. Do not edit it.
defaults:
- shared/common@_here_
- shared/by_seconds@_here_
- shared/speech@_here_
- _self_
- features: fbank
- normalize: auto
- augment: null
_target_: speech_datamodule.KaldiChunkDataModule
batching:
  max_seconds: null
  max_rows: 128
transforms: null
split_transforms: {}
augment: null
features_on_device: false
chunks:
  by: speaker
  min_frames: 200
  max_frames: 400
  min_per_item: 1
  max_per_item: 1
  repeat: null
  speakers_per_batch: null
  same_length: false
  short: auto
  window_frames: null
  window_shift: null
  channels_first: false
  new_speaker_per_speed: false
labels: null
