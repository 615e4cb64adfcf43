defaults:
  - shared/common@_here_
  - shared/by_seconds@_here_
  - shared/mixing@_here_
  - shared/speech@_here_
  - shared/windows@_here_
  - _self_
  - features: fbank
  - normalize: auto
  - augment: null

_target_: speech_datamodule.TaskDataModule

# Your class, and beside it any of its fields.
task:
  _target_: null

tokenizer: null
features_on_device: false
augment: null
transforms: null
split_transforms: {}
