# scripts/make_reference.py writes this file from the typed config. Do not edit it.
defaults:
- fbank
- _self_
snip_edges: false
high_freq: -400.0
sample_scale: 1.0
