# scripts/make_reference.py writes this file from the typed config. Do not edit it.
keys:
- data.instructions
- data.manifest.columns
- data.mixing.weights
- data.partners
- data.predict
- data.remote.storage_options
- data.source_tokenizer
- data.split_transforms
- data.task
- data.test
- data.tokenizer
- data.tokenizer.normalizer
- data.tokens
- data.train
- data.val
