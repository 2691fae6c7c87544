"""Answers in words: a name or a phrase, and a number with its unit."""

import re

from branchwise.engine.tasks.math.numbers import NUMBER

# Not a command, and not a function's name.
WORD = re.compile(r"(?<![\\\w])(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[^\W\d_]{2,}")

# A number after one of these is not the value that it spells.
QUALIFIED = re.compile(r"(?i)\b(?:not|or(?: maybe| perhaps| possibly)?|than|minus|negative) -?\$?\d")
SCALE = re.compile(r" (?:hundred|thousand|[mb]illion|trillion)\b")

_WORDS = rf"{WORD.pattern}\.?(?:[ /]+{WORD.pattern}\.?)*"
_QUANTITY = re.compile(rf"(?:({_WORDS}),? +)?({NUMBER.pattern})(?: +({_WORDS}))?")
_ALGEBRA = re.compile(r"[\\^_=+*<>{}()\[\]|]")
_UNKNOWN = re.compile(r"(?<![A-Za-z\\])[a-z](?![A-Za-z(]| \d)")
_COUNTS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty"""
_SYNONYMS = {"true": "yes", "false": "no"} | {word: str(number) for number, word in enumerate(_COUNTS.split())}


def quantity(text: str) -> tuple[str, str] | None:
    """The number and the words of `5 apples`, `about 5` or `Apollo 11`."""
    found = _QUANTITY.fullmatch(text)
    if not found or QUALIFIED.search(text) or SCALE.match(text, found.end(2)):
        return None
    return found[2], spelling(f"{found[1] or ''} {found[3] or ''}")


def is_relation(claim: str) -> bool:
    """Says whether this is an equation in unknowns, or an inequality, and not a value after its name or its working."""
    left = claim.partition("=")[0]
    unknown = (letter := _UNKNOWN.search(left)) and (set(left) & set("-+^*/") or left[: letter.start()][-1:].isdigit())
    return "=" in claim and not WORD.search(left) and bool(unknown or left.endswith(("<", ">", "!")))


def is_phrase(text: str) -> bool:
    """Two letters may be a product, and `and` may join numbers."""
    words = {word.casefold() for word in WORD.findall(text)} - {"and"}
    return not _ALGEBRA.search(text) and any(len(word) > 2 or word == "no" for word in words)


def is_prose(text: str) -> bool:
    """Says whether no formula could equal this text: it has a long word, and no digit or operator."""
    return set(text).isdisjoint("0123456789\\^+*={") and any(len(word) > 3 for word in WORD.findall(text))


def spelling(text: str) -> str:
    """Without the case, the punctuation and the article in front, and with one word for each of yes, no and 0 to 20."""
    words = re.findall(r"(?<!\w)-?\d+(?:[./:]\d+)*|\w+", text.casefold())
    phrase = " ".join(words[1:] if words[1:] and words[0] in ("the", "a", "an") else words)
    return _SYNONYMS.get(phrase, phrase)
