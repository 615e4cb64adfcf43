# scripts/make_reference.py writes this file from the typed config. Do not edit it.
tokenizer:
  pretrained: null
  max_positions: null
  model: null
  blank_id: null
  dictionary: null
  char_format: false
  normalizer: null
  pre_tokenizer: null
  pre_tokenizer_language: en
  sampling: null
  model_type: unigram
  vocab_size: 1000
  user_symbols: []
  max_sentences: 2000000
  sample_large_corpus: true
  alpha: null
  byte_fallback: false
  character_coverage: 1.0
  max_piece_length: 16
  split_by_whitespace: true
  add_dummy_prefix: true
  bos_id: 0
  pad_id: 1
  eos_id: 2
  unk_id: 3
