"""Real checkpoints whose replies are known, and heads that prefer one kind of reply."""

import numpy as np
import torch

from branchwise.engine.models.checkpoint import Weights
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear
from support.labels import learnable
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


def save_copier(folder, guesses=0.0, **sizes):
    """Replies `+D` with the digit of the question, or as often `$D` with a digit at random, from 1 to 4.

    So a verifier can learn to trust the plus, and no ranking of the answers alone is of any use. With `guesses`
    a little above 0, the greedy reply is a guess.
    """
    model, tokenizer = tiny_model(tie_word_embeddings=False, **sizes), tiny_tokenizer()
    digits, marks = (tokenizer.convert_tokens_to_ids(list(text)) for text in ("1234", "+$"))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embeddings, logits, axes = model.model.embed_tokens.weight, model.lm_head.weight, torch.eye(64)
        embeddings[:], embeddings[digits], embeddings[marks] = 1024 * axes[0], 1024 * axes[1:5], axes[5:7]
        embeddings[marks[1]] *= 1024  # which drowns what attention adds
        attention = model.model.layers[0].self_attn  # uniform: it copies the question's digit to axes 7 to 10
        attention.v_proj.weight[:4], attention.o_proj.weight[7:11, :4] = axes[1:5], 16 * torch.eye(4)
        logits[marks, 0] = logits[digits, 5] = logits[digits, 6] = logits[tokenizer.eos_token_id, 1:5] = 4
        logits[digits] += 4 * axes[7:11]
        logits[[marks[1], digits[0]], [0, 6]] += guesses
    return save_tiny(folder, model)


def copier_problems(count=60):
    questions = [row.question for row in learnable(count, 1)]
    return [{"question": f"{text} {1 + at % 4}", "answer": str(1 + at % 4)} for at, text in enumerate(questions)]


def save_coin_head(folder, coin, favourite):
    return _save_head(folder, coin, {1: 4 if favourite == "1" else -4, 2: 4 if favourite == "2" else -4})


def save_copier_head(folder, copier, favourite):
    """`favourite` is + or $."""
    return _save_head(folder, copier, {6: 0.01 if favourite == "$" else -0.01})


def _save_head(folder, generator, weights):
    weight, fingerprint = np.zeros(64, np.float32), Weights(generator).fingerprint()
    weight[list(weights)] = list(weights.values())
    card = Card("head", "value", "\n", (), generator=generator, generator_fingerprint=fingerprint, layers=(1,))
    Head(card, Linear(weight, 0.0)).save(folder)
    return folder
