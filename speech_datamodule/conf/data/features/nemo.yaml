# scripts/make_reference.py writes this file from the typed config. Do not edit it.
# Null takes the default of the class, or of its preset.
_target_: speech_datamodule.NemoLogMel
sample_rate: null
num_mel_bins: null
frame_length_ms: null
frame_shift_ms: null
fft_size: null
preemphasis_coefficient: null
low_freq: null
high_freq: null
