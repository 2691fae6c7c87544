"""What a model computes: checkpoints, layers and tokenizers."""
