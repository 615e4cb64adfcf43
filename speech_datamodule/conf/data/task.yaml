# scripts/make_reference.py writes this file from the typed config. Do not edit it.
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
partners: {}
transforms: null
split_transforms: {}
augment: null
features_on_device: false
task:
  _target_: null
tokenizer: null
