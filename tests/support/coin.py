"""A real checkpoint that answers 1 or 2 at random, and heads that prefer one of them."""

import numpy as np
import torch

from branchwise.engine.models.checkpoint import Weights
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear
from support.models import save_tiny, tiny_model, tiny_tokenizer


def save_coin(folder):
    """Its layers add nothing, and a token's embedding is an axis: 1 and 2 for those digits, 0 for all others."""
    model, tokenizer = tiny_model(tie_word_embeddings=False), tiny_tokenizer()
    digits = tokenizer.convert_tokens_to_ids(["1", "2"])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embeddings, logits = model.model.embed_tokens.weight, model.lm_head.weight
        embeddings[:, 0] = 1
        embeddings[digits] = torch.eye(embeddings.shape[1])[1:3]
        logits[digits, 0] = logits[tokenizer.eos_token_id, 1:3] = 4
    return save_tiny(folder, model)


def save_coin_head(folder, coin, favourite):
    weight = np.zeros(64, np.float32)
    weight[1:3] = [4 if digit == favourite else -4 for digit in "12"]
    card = Card(
        "head", "value", "\n", (), generator=coin, generator_fingerprint=Weights(coin).fingerprint(), layers=(1,)
    )
    Head(card, Linear(weight, 0.0)).save(folder)
    return folder
