"""Sanitizes a model's or a user's text for display."""

import re

MAX_CHARACTERS = 2000
# Control characters, line separators, bidi overrides and lone surrogates are invisible, and could disguise text.
_HIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str, limit: int = MAX_CHARACTERS) -> str:
    """Truncates text and reveals hidden characters. Leaves markup to the template; the script sets only text nodes."""
    shown = _HIDDEN.sub(lambda found: f"[U+{ord(found[0]):04X}]", text[:limit])
    return shown if len(text) <= limit else f"{shown}… [{len(text) - limit:,} more characters]"
