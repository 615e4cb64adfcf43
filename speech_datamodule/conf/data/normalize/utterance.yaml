# scripts/make_reference.py writes this file from the typed config. Do not edit it.
mode: utterance
means: true
variances: true
unbiased: false
epsilon: null
