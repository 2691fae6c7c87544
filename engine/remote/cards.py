"""Finds our model among those that a server lists, so that no result carries the name of another."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import transformers

from branchwise.engine.errors import InputError
from branchwise.engine.files import short_digest

_PRECISION = re.compile(r"([-_.:](gguf|awq|gptq|dynamic|ud|(b?f|fp|int)\d+|w\d+a\d+|i?q\d(_\w+)?))+$")
_SIZE = re.compile(r"(\d+)([bm])(?![a-z\d])")  # as in 360M
_SGLANG_RESERVE = 16  # tokens at the end of its context that it refuses to fill
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ModelCard:
    """An entry of `/v1/models`."""

    id: str
    root: str | None = None  # where vLLM has loaded it from
    owner: str | None = None
    context: int | None = None
    size: int | None = None  # in bytes. Only llama.cpp gives this and the width
    width: int | None = None

    @classmethod
    def all_in(cls, listing: Any) -> "list[ModelCard]":
        cards = []
        for entry in listing["data"]:
            meta = entry.get("meta") or {}
            context, shape = entry.get("max_model_len") or meta.get("n_ctx"), (meta.get("size"), meta.get("n_embd"))
            context = context and context - _SGLANG_RESERVE * (entry.get("owned_by") == "sglang")
            cards.append(cls(str(entry["id"]), entry.get("root"), entry.get("owned_by"), context, *shape))
        return cards

    @property
    def fingerprint(self) -> str:
        return short_digest(json.dumps([self.id, self.root, self.size]).encode())


def named_card(cards: list[ModelCard], served_name: str, url: str, section: str) -> ModelCard:
    found = [card for card in cards if card.id == served_name]
    found = found or [card for card in cards if _bare(served_name) in (_bare(card.id), _bare(card.root or ""))]
    if len(found) != 1:
        raise InputError(
            f"{url} does not serve {served_name}, but {', '.join(card.id for card in cards)[:300] or 'no model'}. "
            f"Name the model that it serves. If that is the same one, set {section}.served_name."
        )
    return found[0]


def find_card(cards: list[ModelCard], served_name: str, checkpoint: str, url: str, section: str) -> ModelCard:
    """Returns the card of `checkpoint`. With a `served_name` other than that, the user says that they are the same."""
    card = named_card(cards, served_name, url, section)
    if cause := _contradiction(card, checkpoint, vouched=served_name != checkpoint):
        raise InputError(f"The model {card.id} at {url} is not {checkpoint}: {cause}. Name the one that it is.")
    return card


def _contradiction(card: ModelCard, checkpoint: str, vouched: bool) -> str | None:
    config = transformers.PreTrainedConfig.get_config_dict(checkpoint)[0] if card.width else {}
    if (width := config.get("hidden_size", card.width)) != card.width:
        return f"its hidden size is {card.width}, not {width}"
    source = card.root or card.id
    ours, theirs = ({(int(n), unit) for n, unit in _SIZE.findall(_bare(name))} for name in (checkpoint, source))
    published = _HUB_ID.fullmatch(source) and not Path(checkpoint).is_dir()
    if (ours and theirs and ours.isdisjoint(theirs)) or (
        published and not vouched and _bare(source) != _bare(checkpoint)
    ):
        return f"the server has loaded {source}"
    return None


def _bare(name: str) -> str:
    """Drops what differs between copies of one model: the owner or folder, the letter case and the precision."""
    return _PRECISION.sub("", PurePosixPath(name).name.lower())
