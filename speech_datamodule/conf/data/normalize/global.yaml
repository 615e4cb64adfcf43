# scripts/make_reference.py writes this file from the typed config. Do not edit it.
mode: global
means: true
variances: true
stats: null
