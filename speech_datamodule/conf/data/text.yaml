# scripts/make_reference.py writes this file from the typed config. Do not edit it.
defaults:
- shared/common@_here_
- shared/mixing@_here_
- shared/tokenizer@_here_
- _self_
_target_: speech_datamodule.TextDataModule
batching:
  max_seconds: null
  max_rows: null
  max_tokens: 4096
  order: bucketed
  row_multiple: null
  pad_to_multiple: null
  batches_per_step: null
  balance_ranks: false
  costliest_first: false
filter:
  max_tokens: null
  unknown_tokens: refuse
pairs: null
alignments: false
source_tokenizer: null
language_tag: auto
