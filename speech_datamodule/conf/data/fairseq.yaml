# Speech to text, set up from the folder's own config. Null and `from_folder` leave a setting to that file.
defaults:
  - speech_to_text
  - _self_
  - override features: from_folder
  - override normalize: from_folder
  - override augment: null

_target_: speech_datamodule.SpeechToTextDataModule.from_fairseq

config_yaml: config.yaml
language_tag: null
speakers: null

batching:
  order: null

mixing:
  alpha: null

tokenizer:
  pre_tokenizer_language: null
  model_type: null
  vocab_size: null
