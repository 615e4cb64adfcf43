# scripts/make_reference.py writes this file from the typed config. Do not edit it.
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
transforms: null
split_transforms: {}
augment: null
features_on_device: false
n_frames_per_step: 1
targets: seq2seq
language_tag: auto
prompt: null
speakers: true
long_form:
  seconds: null
  timestamps: 0.0
  previous_text: 0.0
  max_pause_seconds: 2.0
