# The defaults of Lhotse's Fbank, which icefall's models are trained on.
defaults:
  - fbank
  - _self_

sample_scale: 1
snip_edges: false
high_freq: -400
