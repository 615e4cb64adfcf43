# scripts/make_reference.py writes this file from the typed config. Do not edit it.
_target_: speech_datamodule.Waveform
sample_rate: null
