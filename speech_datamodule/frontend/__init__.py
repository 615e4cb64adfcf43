"""From a row's audio to a model's input: features, normalisation and augmentation for a whole corpus."""
