_target_: speech_datamodule.WhisperLogMel
# 128 for large-v3 and turbo.
num_mel_bins: 80
