# scripts/make_reference.py writes this file from the typed config. Do not edit it.
mode: speaker
means: true
variances: true
