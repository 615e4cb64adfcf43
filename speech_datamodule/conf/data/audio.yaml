# scripts/make_reference.py writes this file from the typed config. Do not edit it.
defaults:
- shared/common@_here_
- shared/by_seconds@_here_
- shared/mixing@_here_
- shared/speech@_here_
- shared/windows@_here_
- _self_
- features: waveform
- normalize: auto
- augment: null
_target_: speech_datamodule.AudioDataModule
windows:
  seconds: null
transforms: null
split_transforms: {}
augment: null
features_on_device: false
crop:
  samples: null
  seconds: null
  to_shortest: false
  grid: 1
  short: whole
  evaluation: whole
  overlap: 0.0
columns: []
channels: null
label: auto
frame_labels:
  column: null
  file: null
  rate: null
activity:
  rate: null
  max_speakers: null
