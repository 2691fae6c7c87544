"""Whether two answers are the same: numbers exactly, words by their spelling, and the rest by math-verify."""

import re
from fractions import Fraction
from functools import lru_cache

from branchwise.engine.tasks.marks import reply_of
from branchwise.engine.tasks.math.algebra import same_by_algebra
from branchwise.engine.tasks.math.extraction import final_answer
from branchwise.engine.tasks.math.normalization import normalize
from branchwise.engine.tasks.math.numbers import NUMBER, is_rounded, parse_number
from branchwise.engine.tasks.math.units import split_unit
from branchwise.engine.tasks.math.words import is_phrase, is_prose, is_relation, quantity, spelling
from branchwise.engine.tasks.options import letters, option

_MAX_PHRASE = 400  # characters
_MAX_FORMULA = 1000
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mbox|mathrm|mathbf)\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"(?<!\\)\\[ ;:]|\\q?quad\b|~|(?<![\\\d])\\,|(?<!\\)\\,(?!\d)")
_IDLE_SPACE = re.compile(r"(?<!\w) | (?!\w)")
_BRACKETED_UNIT = re.compile(r"(?<=\d )[(\[](?:\$|([^\W\d_]{2,}[^\d()\[\]]*|[%mgsh]))[)\]]$")


def is_correct(gold: str, response: str, question: str = "") -> bool:
    answer = final_answer(response, question)
    if answer is not None and split_unit(plain(normalize(gold))):
        answer = _with_unit(answer, normalize(reply_of(response)[-_MAX_FORMULA:]))
    return answer is not None and equivalent(gold, answer)


@lru_cache(maxsize=2**14)
def equivalent(gold: str, answer: str) -> bool:
    """Safe on any thread. A comparison that takes over 5 seconds of processor time counts as a difference."""
    verdict = _compare(gold, answer)
    return verdict if isinstance(verdict, bool) else same_by_algebra(*verdict)


def plainly_equivalent(gold: str, answer: str) -> bool:
    """Says whether two answers are the same as letters, words or numbers, which takes no algebra."""
    return _compare(gold, answer) is True


def _compare(gold: str, answer: str) -> bool | tuple[str, str]:
    """Returns the verdict, or the two formulas on which it depends."""
    if max(len(gold), len(answer)) > _MAX_FORMULA:
        return gold.split() == answer.split()
    gold, answer = normalize(gold), normalize(answer)
    first, second = plain(gold), plain(answer)
    if _IDLE_SPACE.sub("", first).casefold() == _IDLE_SPACE.sub("", second).casefold():
        return True
    if (own := split_unit(first)) and (other := split_unit(second)):
        return own[1] == other[1] and _compare(own[0], other[0])
    if is_relation(second) and parse_number(first) is not None:  # math-verify would take its right side
        return False
    if "." in first and re.fullmatch(r"-?\d+,\d\d?", second):  # a decimal comma
        second = second.replace(",", ".")
    bare = [text[:-1].rstrip("\\ ") if text.endswith("%") else text for text in (first, second)]
    ours, theirs = map(parse_number, bare)
    if ours is not None and theirs is not None:
        slack = min(abs(ours) * 10, Fraction(1)) / 10**6 if is_rounded(gold) or is_rounded(answer) else 0
        scale = Fraction(100) ** ((bare[0] != first) - (bare[1] != second))  # 20% stands for 20, or for 0.2
        return min(abs(ours - theirs), abs(ours - theirs * scale)) <= slack
    verdict = _same_in_words(first, second) if max(len(first), len(second)) <= _MAX_PHRASE else None
    return (gold, answer) if verdict is None else verdict


def _with_unit(answer: str, reply: str) -> str:
    """Returns a number with the unit that last follows it in the reply, which extraction leaves out."""
    units = re.findall(
        rf"(?<![\d.]){re.escape(answer)}(?!\.?\d)[}}$\\)]*( ?(?:square |cubic )?[A-Za-z./]+(?:\^\{{?\d\}}?)?)?", reply
    )
    measured = answer + units[-1].removesuffix(".") if units and NUMBER.fullmatch(answer) else answer
    return measured if split_unit(measured) else answer


def plain(text: str) -> str:
    """Returns the text without LaTeX's fonts and spaces, or brackets around a unit."""
    text = _LATEX_SPACE.sub(" ", _TEXT_COMMAND.sub(r" \1", text.strip().removeprefix("$").removesuffix("$")))
    return _BRACKETED_UNIT.sub(r"\1", " ".join(text.split())).removesuffix(".").strip()


def _same_in_words(first: str, second: str) -> bool | tuple[str, str] | None:
    """None if these are for algebra, which would read a word as a product of letters, and find anagrams equal."""
    if letters(first) or letters(second):
        return (letters(first) or frozenset(first)) == (letters(second) or frozenset(second))
    for measured, other in ((split_unit(first), second), (split_unit(second), first)):
        if measured and parse_number(other) is not None:
            return _compare(measured[0], other)
    options = [option(text.upper() if len(text) == 1 else text) for text in (first, second)]
    if options[0] and options[1]:
        return options[0][0] == options[1][0]
    if options[0] and options[0][1]:
        return _compare(options[0][1], second)
    if options[1] and options[1][1]:
        return _compare(first, options[1][1])
    ours, theirs = quantity(first), quantity(second)
    if ours and theirs and (ours[1] or theirs[1]):
        return (ours[1] == theirs[1] or not (ours[1] and theirs[1])) and _compare(ours[0], theirs[0])
    if is_prose(first) or is_prose(second):
        return spelling(first) == spelling(second)
    simple = [is_phrase(text) or text.isalpha() or parse_number(text) is not None for text in (first, second)]
    if all(simple) and (is_phrase(first) or is_phrase(second) or min(len(first), len(second)) == 1):
        return spelling(first) == spelling(second)
    return None
