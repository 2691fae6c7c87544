"""The letters of multiple choice: those that a question lists, and those that a few words name."""

import re
from itertools import pairwise
from string import ascii_uppercase

from branchwise.engine.tasks.prose import NEGATIONS, words_of

_LISTED = re.compile(r"(?<!\S)\(?([A-Za-z])[.):] ")
_OPTION = re.compile(
    r"(?:(?i:option|choice|letter) )?"
    r"(?:[(\[]([A-Za-z])[)\]]|([A-Z])(?:[.):,]|(?= [-\u2013\u2014] [^\W\d]{2}| \(|$)))(?:\s+(.*))?"
)
# The letter was one of several, an initial or a variable.
_GOES_ON = re.compile(
    r"(?:(?:or|and|/) )?(?:[A-Z]|\([A-Za-z]\))(?:$|[,.]| or | and )|(?!(?<=\) )-\d)[-+*/=^] ?[\w(](?![a-z]{2})"
    r"|\\(?:cdot|times|cup|cap)\b|.*\b(?:and|or) \([A-Z]\)"
)
_CHOICE = re.compile(
    r"(?i:\b(?:choose|pick|select|go with|(?:correct|right|best) \w+ (?:here )?is)(?: option| choice)?"
    r"|\b(?:matches|is|be|to) (?:option|choice)) \(?([A-Z])\)?(?:[.,:]|$)"
    r"|(?<![\w(])\(?([A-Z])\)? is (?:correct|right|the (?:(?:correct|right|best) (?:option|choice|answer|one)|answer))"
    r"(?:[.!:]|$|,? (?:because|since|as)\b)"
)
_DOUBTS = NEGATIONS | {"if", "whether", "some", "many", "might"}


def listed_options(question: str) -> dict[str, str]:
    """Returns the text of each option by its letter. Options stand one a line, or else all in one line."""
    labels = list(_LISTED.finditer(question))
    for candidates in ([label for label in labels if _starts_a_line(label)], labels):
        run: list[re.Match[str]] = []
        best = run
        for label in candidates:
            if (letter := label[1].upper()) == "A":
                run = []
            if letter == ascii_uppercase[len(run) : len(run) + 1]:
                run.append(label)
                best = run if len(run) > 1 else best
        if len(best) > 1:
            texts = [question[label.end() : later.start()] for label, later in pairwise(best)]
            texts.append(question[best[-1].end() :].partition("\n")[0])
            return {letter: text.strip().rstrip(",;") for letter, text in zip(ascii_uppercase, texts, strict=False)}
    return {}


def option(text: str) -> tuple[str, str] | None:
    """Returns the letter and the text of `B`, `(b)`, `Option B` or `B. Paris`. `A or B` is no option."""
    found = _OPTION.fullmatch(text)
    if not found or (found[3] and _GOES_ON.match(text, found.start(3))):
        return None
    return (found[1] or found[2]).upper(), found[3] or ""


def letters(text: str) -> frozenset[str] | None:
    """Returns the options of `A, C` or `(A) and (C)`."""
    items = [item.strip("()[]") for item in text.replace(",", " ").split() if item not in ("and", "&")]
    return frozenset(items) if len(items) > 1 and set(items) <= set(ascii_uppercase) else None


def option_chosen_in(sentence: str) -> str | None:
    """Returns the letter of `I would choose D` or `Option C is correct`, unless the sentence doubts it."""
    for found in reversed(list(_CHOICE.finditer(sentence))[-8:]):
        if _DOUBTS.isdisjoint(words_of(sentence[: found.start()].rpartition(", ")[2])):
            return found[1] or found[2]
    return None


def _starts_a_line(label: re.Match[str]) -> bool:
    return f"\n{label.string[max(0, label.start() - 8) : label.start()]}".rstrip(" \t-*").endswith("\n")
