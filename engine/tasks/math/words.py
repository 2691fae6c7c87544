"""Answers in words: the letter of an option, a name or a phrase, and a number with its unit."""

import re

from branchwise.engine.tasks.math.numbers import NUMBER

# Not a command, and not a function's name.
WORD = re.compile(r"(?<![\\\w])(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)[^\W\d_]{2,}")

# A number with one of these is not the value that it spells.
QUALIFIED = re.compile(r"(?i)\b(?:not|or|than|minus|negative) +-?\$?\d|\d +(?:hundred|thousand|[mb]illion|trillion)\b")

_OPTION = re.compile(
    r"(?:(?i:option|choice|letter) )?"
    r"(?:\(([A-Za-z])\)|([A-Z])(?:[.):,]|(?= [-\u2013\u2014] [^\W\d]{2}| \(|$)))(?:\s+(.*))?"
)
_SECOND_OPTION = re.compile(
    r"(?:(?:or|and|/) )?(?:[A-Z]|\([A-Za-z]\))(?:$|[,.]| or | and )|[-+*/=^] ?[\w(]|\\(?:cdot|times|cup|cap)\b"
)
_WORDS = rf"{WORD.pattern}\.?(?:[ /]+{WORD.pattern}\.?)*"
_QUANTITY = re.compile(rf"(?:({_WORDS}),? +)?({NUMBER.pattern})(?: +({_WORDS}))?")
_ALGEBRA = re.compile(r"[\\^_=+*<>{}()\[\]|]")
_COUNTS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty"""
_SYNONYMS = {"true": "yes", "false": "no"} | {word: str(number) for number, word in enumerate(_COUNTS.split())}


def option(text: str) -> tuple[str, str] | None:
    """The letter and the text of `B`, `(b)`, `Option B` or `B. Paris`. `A or B` is no option."""
    found = _OPTION.fullmatch(text)
    rest = (found[3] or "") if found else ""
    negative = found and re.match(r"-\d", rest) and text[: found.start(3)].rstrip().endswith(")")
    if not found or (_SECOND_OPTION.match(rest) and not negative) or re.search(r"\b(?:and|or) \([A-Z]\)", rest):
        return None
    return (found[1] or found[2]).upper(), rest


def letters(text: str) -> frozenset[str] | None:
    """Returns the options of `A, C` or `(A) and (C)`."""
    items = [item.strip("()") for item in re.split(r",? (?:and|&) |, ?| ", text)]
    return frozenset(items) if len(items) > 1 and all(re.fullmatch("[A-Z]", item) for item in items) else None


def quantity(text: str) -> tuple[str, str] | None:
    """The number and the words of `5 apples`, `about 5` or `Apollo 11`."""
    found = _QUANTITY.fullmatch(text)
    return (found[2], spelling(f"{found[1] or ''} {found[3] or ''}")) if found and not QUALIFIED.search(text) else None


def is_relation(claim: str) -> bool:
    """Says whether this is an equation in unknowns, or an inequality, and not a value after its name or its working."""
    left = claim.partition("=")[0]
    unknown = re.search(r"(?<![A-Za-z\\])[a-z](?![A-Za-z(]| \d)", left) and re.search(r"[-+^*/]|\d[a-z]", left)
    return "=" in claim and not WORD.search(left) and bool(unknown or left.endswith(("<", ">", "!")))


def is_phrase(text: str) -> bool:
    """Two letters may be a product, and `and` may join numbers."""
    words = {word.casefold() for word in WORD.findall(text)} - {"and"}
    return not _ALGEBRA.search(text) and any(len(word) > 2 or word == "no" for word in words)


def spelling(text: str) -> str:
    """Without the case, the punctuation and the article in front, and with one word for each of yes, no and 0 to 20."""
    words = re.findall(r"(?<!\w)-?\d+(?:[./:]\d+)*|\w+", text.casefold())
    phrase = " ".join(words[1:] if words[1:] and words[0] in ("the", "a", "an") else words)
    return _SYNONYMS.get(phrase, phrase)
