# One of noise, music and babble for each row. The paths start at data.root.
musan:
  _target_: speech_datamodule.OneOf
  weights: null
  probability: null
  steps:
    noise:
      _target_: speech_datamodule.Noise
      manifest: musan/noise
      min_snr: 0
      max_snr: 15
      min_count: 1
      max_count: 1
      probability: null
    music:
      _target_: speech_datamodule.Noise
      manifest: musan/music
      min_snr: 5
      max_snr: 15
      min_count: 1
      max_count: 1
      probability: null
    speech:
      _target_: speech_datamodule.Noise
      manifest: musan/speech
      min_snr: 13
      max_snr: 20
      min_count: 3
      max_count: 7
      probability: null
