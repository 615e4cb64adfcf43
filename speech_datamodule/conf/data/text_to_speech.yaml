# scripts/make_reference.py writes this file from the typed config. Do not edit it.
defaults:
- shared/common@_here_
- shared/by_seconds@_here_
- shared/mixing@_here_
- shared/speech@_here_
- _self_
_target_: speech_datamodule.TextToSpeechDataModule
partners: {}
stats: null
pitch_stats: null
energy_stats: null
phones: null
speakers: null
normalize: null
blank: auto
tokens: auto
sample_rate: 22050
hop_length: null
spectrogram:
  kind: mel
  framing: centered
  n_fft: 1024
  win_length: null
  n_mels: 80
  f_min: 0.0
  f_max: null
  mel_scale: slaney
  power: 1.0
  log: ln
  floor: 1.0e-05
waveforms: true
window_frames: null
