"""The parts of running text: sentences, and Markdown's emphasis."""

import re

EMPHASIS = re.compile(r"(?<![\w*\\}^)`])(\*{1,3}|_{1,3}|`)(?=[^\s*_`])([^\n]{1,200}?)(?<![\s*_^`])\1(?![\w*{`])")
NEGATIONS = frozenset({"not", "neither", "nor", "never", "cannot", "can't", "isn't", "wrong", "incorrect"})

_ABBREVIATIONS = frozenset({"St", "Mt", "Dr", "Mr", "Mrs", "Ms", "Jr", "Sr", "Prof", "Gen", "Rs", "vs", "v", "approx"})
_OPENERS = frozenset({"A", "An", "The", "This", "That", "There", "It", "Its", "It's", "He", "She", "They", "We", "I"})
_EXPLANATION = re.compile(r" (?:because|since|which)\b(?! is \S*\d)|, (?:as|not|who|where)\b")


def without_emphasis(text: str) -> str:
    return EMPHASIS.sub(r"\2", EMPHASIS.sub(r"\2", text))  # one may hold another


def sentences(line: str) -> list[str]:
    """Splits a line after each closing stop. That of an initial or a title closes only before a word such as `The`."""
    words, found, start = line.split(), [], 0
    for at, word in enumerate(words[:-1]):
        stem = word.strip("*_\"'(")
        last = stem[:-1].rpartition(".")[2]
        is_unit = at > 0 and words[at - 1][-1].isdigit()
        shortened = last in _ABBREVIATIONS or (len(last) == 1 and last.isupper() and not is_unit)
        shortened |= "." in stem[:-1] and last.isalpha() and words[at + 1].islower()  # 11 p.m. to midnight
        if stem.endswith((".", "!", "?")) and (not shortened or words[at + 1] in _OPENERS):
            found.append(" ".join(words[start : at + 1]))
            start = at + 1
    return [*found, " ".join(words[start:])]


def first_clause(text: str) -> str:
    """Returns the first sentence of the first line, without its stop or an explanation that follows."""
    return _EXPLANATION.split(sentences(text.partition("\n")[0])[0], maxsplit=1)[0].rstrip("., ")


def has_digits(text: str) -> bool:
    return any(map(str.isdecimal, text))


def words_of(text: str) -> list[str]:
    return [word.strip("*_.,;:!?()\"'") for word in text.casefold().split()]
