defaults:
  - shared/common@_here_
  - shared/mixing@_here_
  - shared/tokenizer@_here_
  - _self_

_target_: speech_datamodule.TextDataModule

pairs: null
alignments: false
source_tokenizer: null
language_tag: auto

batching:
  max_seconds: null
  max_tokens: 4096
  max_rows: null
  order: bucketed
  row_multiple: null
  pad_to_multiple: null
  balance_ranks: false
  costliest_first: false

filter:
  max_tokens: null
  unknown_tokens: refuse
