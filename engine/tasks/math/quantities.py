"""Which of a sentence's numbers is its answer."""

import re
from collections.abc import Iterator
from fractions import Fraction

from branchwise.engine.tasks.math.numbers import NUMBER, parse_number
from branchwise.engine.tasks.math.words import QUALIFIED, SCALE, spelling
from branchwise.engine.tasks.prose import EMPHASIS, has_digits

POWER_OF_UNIT = re.compile(r"(?:(?<=[A-Za-z]{2})|(?<=\d m)|(?<=\dm))\^\{?\d\}?")

# Words that lead to a sentence's result, or away from it to its reason.
_TURN = re.compile(
    r"(?P<reason> (?:because|since) |, not )"
    r"|=|\b(?:equals|equaling|gives|result\w+ in|to get(?! to)|find (?:out|that)"
    r"|total of|rounds? (?:up|down|to)|so|then)\b"
)
# Brackets, an opening phrase, or a number under a preposition. A price is none: "12 cups for $48".
_ASIDE = re.compile(
    r"(?<!\\)\([^()]*\)|(?i:^(?:(?:so|thus|therefore|hence),? )?"
    r"(?:after|before|in|for|with|at|on|over|if|when|by|from|of|since|because)\b.*?, "
    r"|\b(?:after|before|in|for|over|within|per|on|at|across|among|from|by|than|out of|step|\w{2,12}ing) "
    r"(?:(?:the|all|each|of|his|her|their|first|last|away|up|another) ){0,4}\d[\d.,]*"
    r"|\b(?:after|when|if) [^,\d]{0,40}\d[\d.,]*|\b\d+(?:st|nd|rd|th|-[a-z]))"
)

Value = Fraction | str


def result_of(sentence: str) -> str:
    """Returns the part of a sentence that holds its result: `64 in all` of `16 * 4 = 64 in all because ...`."""
    start, end = 0, len(sentence)
    for turn in _TURN.finditer(sentence):
        if turn["reason"] and has_digits(sentence[start : turn.start()]):
            end = turn.start()
            break
        if not turn["reason"] and has_digits(sentence[turn.end() :]):
            start = turn.end()
    return sentence[start:end].strip()


def main_number(phrase: str, reply: str = "", question: str = "") -> str | None:
    """Returns the number that a phrase of the reply gives as the answer, or None if that is not clear."""
    phrase = POWER_OF_UNIT.sub("", phrase)
    numbers = {_value(found[0]): found for found in NUMBER.finditer(phrase)}
    hedge = QUALIFIED.search(phrase)
    if hedge and not (len(numbers) > 1 and hedge[0].startswith("than")):
        return None
    for likely in _clues(phrase, reply, question) if len(numbers) > 1 else ():
        numbers = {value: found for value, found in numbers.items() if value in likely} or numbers
    if len(numbers) != 1:
        return None
    (found,) = numbers.values()
    return found[0].replace("$", "") + (scale[0] if (scale := SCALE.match(phrase, found.end())) else "")


def new_numbers(text: str, question: str) -> set[Value]:
    """Returns the numbers of a text that the question does not give, in digits or in words."""
    return _values(text) - _values(" ; ".join([question, *map(spelling, question.replace("-", " ").split())]))


def without_asides(text: str) -> str:
    return _ASIDE.sub(" ; ", text)


def _clues(phrase: str, reply: str, question: str) -> Iterator[set[Value]]:
    """Yields the numbers that are stressed, not given in the question, outside asides, and last worked out."""
    spans = EMPHASIS.finditer(reply.rpartition("\n")[2])
    yield _values(" ; ".join(without_asides(span[2]) for span in spans))  # not that of **Step 3:**
    yield new_numbers(phrase, question)
    yield _values(without_asides(phrase))
    _, equals, result = reply.rpartition("=")
    yield set(map(_value, NUMBER.findall(result)[:1] if equals else ()))


def _values(text: str) -> set[Value]:
    return set(map(_value, NUMBER.findall(text)))


def _value(number: str) -> Value:
    value = parse_number(number)
    return number if value is None else value
