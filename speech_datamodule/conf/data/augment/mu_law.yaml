# Null takes the default of the class.
mu_law:
  _target_: speech_datamodule.MuLaw
  bits: null
  probability: null
