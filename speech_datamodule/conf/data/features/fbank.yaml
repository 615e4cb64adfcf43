# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
_target_: speech_datamodule.Fbank
sample_rate: null
num_mel_bins: null
frame_length_ms: null
frame_shift_ms: null
window_type: null
preemphasis_coefficient: null
remove_dc_offset: null
snip_edges: null
low_freq: null
high_freq: null
dither: null
round_to_power_of_two: null
use_power: null
use_log_fbank: null
use_energy: null
energy_floor: null
sample_scale: null
