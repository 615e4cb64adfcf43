# Null takes the default of the class.
band_limit:
  _target_: speech_datamodule.BandLimit
  low_hz: null
  high_hz: null
  probability: null
