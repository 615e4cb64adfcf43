# scripts/make_reference.py writes this file from the typed config. Do not edit it.
defaults:
- shared/common@_here_
- shared/by_seconds@_here_
- shared/mixing@_here_
- shared/tokenizer@_here_
- shared/speech@_here_
- _self_
- features: fbank
- normalize: auto
- augment: null
_target_: speech_datamodule.ChatDataModule
batching:
  max_seconds: null
  max_tokens: 4096
transforms: null
split_transforms: {}
augment: null
features_on_device: false
chat_template: null
audio_tokens:
  token: null
  per_second: null
  count: null
instructions: null
