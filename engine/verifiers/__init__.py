"""Trained verifiers: their labels, training, storage, scoring, quantization and gate."""
