"""The heads that ship with Branchwise. `heads/`, in the repository, has their recipe."""

from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.engine.models.checkpoint import Weights
from branchwise.engine.verifiers.card import Card

BUILTIN = "builtin"
FOLDER = Path(__file__).with_name("heads")


def builtin_head(generator: str) -> Path:
    """`generator` is a Hugging Face id, or the folder of a copy."""
    cards = {folder: card for folder in sorted(FOLDER.iterdir()) if (card := Card.find(folder))}
    fingerprint = Weights(generator).fingerprint() if Path(generator).is_dir() else None
    for folder, card in cards.items():
        if card.generator_fingerprint == fingerprint if fingerprint else card.generator == generator:
            return folder
    raise InputError(
        f"No head ships for {generator}, only for model={', '.join(folder.name for folder in cards)}. "
        "Train one with `branchwise train-prm`."
    )
