"""Whether two answers are the same: numbers exactly, words by their spelling, and the rest by math-verify."""

import re
import unicodedata
from fractions import Fraction
from functools import lru_cache

from branchwise.engine.tasks.math.algebra import same_by_algebra
from branchwise.engine.tasks.math.extraction import final_answer
from branchwise.engine.tasks.math.numbers import is_rounded, parse_number, plain_digits
from branchwise.engine.tasks.math.words import is_phrase, option, quantity, spelling

_MAX_PHRASE = 400  # characters
_PERCENT = re.compile(r"\\?%$")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mbox|mathrm|mathbf)\{([^{}]*)\}")


def is_correct(gold: str, response: str) -> bool:
    answer = final_answer(response)
    return answer is not None and equivalent(gold, answer)


@lru_cache(maxsize=2**14)
def equivalent(gold: str, answer: str) -> bool:
    """Safe on any thread. A comparison that takes over 5 seconds counts as a difference."""
    first, second = _plain(gold), _plain(answer)
    if first.casefold() == second.casefold():
        return True
    bare = [_PERCENT.sub("", text) for text in (first, second)]
    ours, theirs = map(parse_number, bare)
    if ours is not None and theirs is not None:
        slack = min(abs(ours) * 10, Fraction(1)) / 10**6 if is_rounded(gold) or is_rounded(answer) else 0
        scale = Fraction(100) ** ((bare[0] != first) - (bare[1] != second))  # 20% stands for 20, or for 0.2
        return min(abs(ours - theirs), abs(ours - theirs * scale)) <= slack
    verdict = _same_in_words(first, second) if max(len(first), len(second)) <= _MAX_PHRASE else None
    return same_by_algebra(gold, answer) if verdict is None else verdict


def _plain(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", unicodedata.normalize("NFC", plain_digits(text))).strip().removesuffix(".")


def _same_in_words(first: str, second: str) -> bool | None:
    """None if these are for algebra, which would read a word as a product of letters, and find anagrams equal."""
    options = [option(text.upper() if len(text) == 1 else text) for text in (first, second)]
    if options[0] and options[1]:
        return options[0][0] == options[1][0]
    if options[0] and options[0][1]:
        return equivalent(options[0][1], second)
    if options[1] and options[1][1]:
        return equivalent(first, options[1][1])
    ours, theirs = quantity(first), quantity(second)
    if ours and theirs and (ours[1] or theirs[1]):
        return (ours[1] == theirs[1] or not (ours[1] and theirs[1])) and equivalent(ours[0], theirs[0])
    simple = [is_phrase(text) or text.isalpha() or parse_number(text) is not None for text in (first, second)]
    if all(simple) and (is_phrase(first) or is_phrase(second)):
        return spelling(first) == spelling(second)
    return None
