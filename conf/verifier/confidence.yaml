# The generator's own token probabilities.
kind: confidence
