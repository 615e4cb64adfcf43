defaults:
  - shared/common@_here_
  - shared/by_seconds@_here_
  - shared/mixing@_here_
  - shared/tokenizer@_here_
  - shared/speech@_here_
  - shared/windows@_here_
  - _self_
  - features: fbank
  - normalize: auto
  - augment: null

_target_: speech_datamodule.SpeechToTextDataModule

features_on_device: false
augment: null
transforms: null
split_transforms: {}

targets: seq2seq
language_tag: auto
prompt: null
speakers: true
n_frames_per_step: 1
