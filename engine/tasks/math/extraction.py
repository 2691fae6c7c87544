"""The final answer of a response: the value that it marks, else the one in its closing sentence."""

import re

from branchwise.engine.tasks.marks import Mark, marks, reply_of
from branchwise.engine.tasks.math.normalization import normalize
from branchwise.engine.tasks.math.numbers import NUMBER, parse_number
from branchwise.engine.tasks.math.quantities import POWER_OF_UNIT, main_number, new_numbers, result_of, without_asides
from branchwise.engine.tasks.math.words import QUALIFIED, SCALE, WORD, is_relation
from branchwise.engine.tasks.options import letters, option, option_chosen_in
from branchwise.engine.tasks.prose import first_clause, has_digits, sentences, words_of

_LONGEST = 2000  # characters that are read after an announcement, or at the end of a reply with none
_SHORT_PHRASE = 3  # words
_JOINERS = str.maketrans("", "", " '-")
_FILLERS = frozenset({"about", "approximately", "exactly", "actually", "indeed", "therefore", "thus", "then", "simply"})

_MATH = re.compile(
    r"\$\$((?:\\.|[^$\\])++)\$\$|\$((?:\\.|[^$\\\n])++)\$(?!\d)|\\[(\[]((?:(?!\\[(\[]).)+?)\\[)\]]", re.DOTALL
)
_AND = re.compile(r",? (?:and|or) |;|,(?!\d)")
_STARS = re.compile(r"((?<=\w)\*\*(?=\d))|\*\*")
# A number, and then a comment on it: `64 - she pays 4 each`, `12 (3 * 4 = 12)`.
_COMMENTED = re.compile(
    rf"({NUMBER.pattern}%?)"
    r'(?:(?: [-\u2013\u2014]|;) (?!or |and |sin|cos|tan|log)(?:I|[A-Za-z]{2,}) | \| |, "| \(.*(?:[=*]| x ))'
)
_OPERATION = re.compile(r"\\[a-zA-Z]|[*^+]|\d [-/] \d")
_UNIT = re.compile(rf" {WORD.pattern}(?![^{{]*\}})")  # a word outside braces
_NAMED_PART = re.compile(r"\\(?:begin|end|text)\{[^{}]*\}")
# A term whose value is none of its numbers.
_NOT_DIGITS = re.compile(r"\\(?:sqrt|[dt]?frac|pi)|\^|\d,\d\d?(?!\d)|\d:\d\b")


def final_answer(response: str, question: str = "") -> str | None:
    """The question tells an answer from the given numbers that a sentence repeats."""
    reply = reply_of(response)
    found = marks(reply)
    if stated := stated_answer(found, question):
        return stated
    asides = [(mark, claim) for mark in found if mark.kind == "aside" and (claim := _claimed(mark, question))]
    closing = (claim for mark, claim in asides if "\n" not in mark.text.strip() and not _has_words(claim))
    return next(closing, None) or _guessed(reply, question) or next((claim for _, claim in asides), None)


def marked_answer(text: str) -> str | None:
    """Returns what a text boxes or announces, as it is written there. It never guesses from how the text ends."""
    found = marks(reply_of(text))
    if marker := next((mark for mark in found if mark.kind == "marker" and "\n" not in mark.text.strip()), None):
        return marked_answer(marker.text) or marker.text.strip()
    if found and found[0].kind == "box":
        return _boxed(found[0])
    asides = (_claimed(mark, "") for mark in found if mark.kind == "aside")
    return stated_answer(found) or next((each for each in asides if each and len(each.split()) <= _SHORT_PHRASE), None)


def stated_answer(found: list[Mark], question: str = "") -> str | None:
    """Returns the answer of the first mark that clearly states one."""
    for mark in found:
        if mark.kind == "box":
            boxed = normalize(_boxed(mark))
            later = stated_answer([each for each in marks(mark.after) if each.kind != "box"], question)
            later = later or option_chosen_in(normalize(mark.after.strip()[-_LONGEST:].rpartition("\n")[2]))
            return later if later and option(later) and not option(boxed) else boxed
        if mark.kind != "aside" and (claim := _claimed(mark, question)):
            return claim
    return None


def is_bare(reply: str) -> bool:
    """Says whether a reply is one number or formula, with no working."""
    text = reply.strip()
    return has_digits(text) and not (set(text) & set("=\n") or _has_words(text))


def _boxed(mark: Mark) -> str:
    return ", ".join({parse_number(part) or part: part for part in mark.parts}.values())


def _claimed(mark: Mark, question: str) -> str | None:
    text = _plain(mark.text[:_LONGEST])
    if formulas := _formulas(text):
        return formulas
    claim = first_clause(text).strip("*")
    if claim.startswith('"') and (mark.kind == "field" or claim.count('"') == 2):
        claim = claim.split('"')[1]
    while claim.partition(" ")[0].rstrip(",") in _FILLERS:
        claim = claim.partition(" ")[2]
    if not any(map(str.isalnum, claim)):
        return None
    if commented := _COMMENTED.match(claim):
        return commented[1]
    if (chosen := option(claim)) and claim[1:2] == ".":  # what follows may be a new sentence
        return chosen[0]
    if chosen or letters(claim) or (is_relation(claim) and not _listed(claim)):
        return claim
    if letter := option_chosen_in(claim):
        return letter
    if _heads_working(mark, text, question):
        return _guessed(mark.text, question) if mark.kind == "tags" else None
    line = mark.text[:_LONGEST].partition("\n")[0]
    return _listed(claim) or _value(claim.rpartition("=")[2].strip(), f"{mark.before[-_LONGEST:]} ; {line}", question)


def _heads_working(mark: Mark, text: str, question: str) -> bool:
    """Says whether the mark stands over a whole solution, as `Answer:` may at the top of a reply."""
    line, _, rest = text.strip().partition("\n")
    first, *others = sentences(line.removeprefix("1. "))
    if mark.kind not in ("label", "tags") or NUMBER.match(first) or len(WORD.findall(first)) < _SHORT_PHRASE:
        return False
    opens = mark.kind == "tags" or not mark.before.strip("#* \n") or line.startswith("1. ")
    more = " ".join([*others, rest]).strip()
    explains = more.partition(" ")[0].endswith(":") or mark.text.partition("\n")[0].count("**") > 1
    works_on = "=" in first + more or line.startswith("1. ") or not new_numbers(first, question)
    return opens and has_digits(more) and works_on and not explains


def _value(phrase: str, reply: str, question: str) -> str | None:
    """Returns the formula or the number in a phrase, or else the phrase. A sentence with unclear numbers has none."""
    head = _UNIT.split(phrase, maxsplit=1)[0].rstrip(",")
    if _OPERATION.search(head) and not _has_words(head) and not QUALIFIED.search(phrase):
        return head
    words = WORD.findall(_NAMED_PART.sub("", phrase))
    is_name = all(word[0].isupper() for word in words)  # as are Apollo 11 and July 4, 1776, and any formula
    if not has_digits(phrase) or (is_name and not NUMBER.fullmatch(phrase)):
        return phrase
    if NUMBER.match(phrase.lstrip("\\€£")):  # what follows is an aside, or part of the answer: 3 hours 20 minutes
        return main_number(phrase) or phrase
    number = _last_formula(phrase) or main_number(result_of(phrase), reply, question)
    return number or (phrase if len(words) <= _SHORT_PHRASE else None)


def _formulas(text: str) -> str:
    """Returns the formula that starts the text, with any that are listed after it and any words that carry it on."""
    parts, at, rest = [], 0, ""
    while found := _MATH.match(text, at):
        parts.append(found[found.lastindex or 0].strip().removesuffix("."))
        if not (joined := _AND.match(rest := text[found.end() :])):
            break
        at = len(text) - len(rest[joined.end() :].lstrip(" "))
    more = first_clause(f"_{rest}")[1:]
    carried = more if more.lstrip(", ").startswith(("and ", "or ")) and has_digits(more) else ""
    return ", ".join(parts) + (scale[0] if (scale := SCALE.match(rest)) else carried)


def _listed(claim: str) -> str | None:
    values = [item.rpartition("=")[2].strip() for item in _AND.split(claim)]
    plain = (NUMBER.fullmatch(value) or ("\\" in value and not WORD.search(value)) for value in values)
    return ", ".join(values) if len(values) > 1 and all(plain) else None


def _guessed(reply: str, question: str) -> str | None:
    """Reads a reply that marks nothing: a closing option, a few words, or the last sentence with a value."""
    ending = reply.strip()[-_LONGEST:]
    lines = _plain(ending).split("\n")
    last = lines[-1].strip().removesuffix(".")
    if (chosen := option(last)) and (len(lines) == 1 or not chosen[1]):
        return last
    if letter := option_chosen_in(last):
        return letter
    is_phrase = len(words_of(last)) <= _SHORT_PHRASE and last.rstrip("!").translate(_JOINERS).isalpha()
    if len(lines) == 1 and len(last) > 1 and is_phrase:
        return last.rstrip("!")
    if is_bare(ending) and last.isascii() and ("+" in last or not main_number(last)):
        return last.strip("$")
    valued = [each for line in lines for each in sentences(line) if has_digits(each) or _last_formula(each)]
    if not valued:
        return None
    sentence = valued[-1].removesuffix(".")
    if " or " in sentence and (listed := _listed(sentence.partition("=")[2])):
        return listed
    result = result_of(sentence)
    return _last_formula(sentence if sentence.endswith(result) else result) or main_number(result, ending, question)


def _last_formula(sentence: str) -> str | None:
    """Returns the value that ends a sentence if it is a formula: that of \\frac{1}{2} is not its last number."""
    spans = [found for found in _MATH.finditer(sentence) if not has_digits(without_asides(sentence[found.end() :]))]
    value = (spans[-1][spans[-1].lastindex or 0] if spans else sentence).rpartition("=")[2].strip()
    if "\\" in value and _OPERATION.search(value) and not _has_words(value):
        return value
    terms = [term for term in POWER_OF_UNIT.sub("", sentence).split() if has_digits(term)]
    return terms[-1].rpartition("=")[2].strip("$.,") if terms and _NOT_DIGITS.search(terms[-1]) else None


def _plain(text: str) -> str:
    """Also drops the half of an emphasis that began earlier, which Python's power is not."""
    return _STARS.sub(lambda stars: "^" if stars[1] else "", normalize(text))


def _has_words(text: str) -> bool:
    return WORD.search(_NAMED_PART.sub("", text)) is not None
