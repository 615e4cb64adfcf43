defaults:
  - data: speech_to_text
  - _self_

ckpt_path: null

# The optimizer step that replay shows.
step: null

# Where check, inspect, replay and pack write.
output: null

trainer:
  accelerator: auto
  devices: 1
  max_epochs: null
  max_steps: -1
  default_root_dir: runs

model:
  width: 192
  learning_rate: 0.002

pack:
  content: audio
  shard_hours: 10
