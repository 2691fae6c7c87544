"""Trains a separate reward model with DeepSpeed ZeRO."""
