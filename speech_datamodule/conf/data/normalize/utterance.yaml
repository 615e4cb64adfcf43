mode: utterance
means: true
variances: true
unbiased: false
epsilon: null
