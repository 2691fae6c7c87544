"""Works out a file's task from its rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import sqrt
from typing import Literal, NamedTuple

from branchwise.engine.data.columns.answers import read_answers
from branchwise.engine.data.columns.choices import read_options, shuffled_options
from branchwise.engine.data.columns.columns import Cell, has_column, text, verbatim
from branchwise.engine.data.columns.gold import MISSING, is_prose
from branchwise.engine.data.columns.notation import damage
from branchwise.engine.data.columns.programs import has_tests
from branchwise.engine.data.columns.roles import count_words, names_labels
from branchwise.engine.data.columns.schema import Schema
from branchwise.engine.data.columns.tools import has_calls
from branchwise.engine.data.readers import Row, structure
from branchwise.engine.errors import InputError
from branchwise.engine.tasks.label import MAX_LABELS, label_words
from branchwise.engine.tasks.math.extraction import marked_answer
from branchwise.engine.tasks.math.words import WORD

_MATH_SHARE = 0.75  # of the gold answers. MATH has a few words among its answers, and trivia has some numbers
_HEAD = 20  # rows that show a file's layout
_MOST_WORDS = 8  # in a label
_YES_NO = {("yes",), ("no",), ("maybe",), ("true",), ("false",)}
_LETTERS = re.compile(r"\(?[A-Ja-j][.)]?|\(?[A-J][.)] .+|[A-J](?:(?:, ?| and )[A-J])+")
_QUANTITY = re.compile(r"[^\w\s]{0,2}\d[\d.,/]*(?: ?[^\d\s]{1,12}){0,2}")
_DATE = re.compile(r"(?:1\d|20)\d\d(?:s|[-\u2013]\d+|-\d\d-\d\d)?|\d\d?[./]\d\d?[./]\d{2,4}")
_NUMBER = re.compile(r"\d[\d.,]*")
_ASKS_A_NUMBER = re.compile(r"(?i)how (?:many|much)|[?\uff1f]\s*$")


class Inferred(NamedTuple):
    name: Literal["code", "calls", "choice", "math", "label", "text"]
    reason: str  # a clause that can follow "since"
    labels: tuple[str, ...] = ()


class _Example(NamedTuple):
    where: str
    question: str  # empty in a file of responses that has none
    column: str
    answers: tuple[str, ...]
    has_options: bool


Files = Sequence[Sequence[Row]]


def infer_task(files: Files, schema: Schema, response: str | None = None, own_grader: bool = False) -> Inferred:
    """Judges the files together. `response` is as for `Schema.fitted`. A row's faults are left for loading to name."""
    head = [row for rows in files for row in rows[:_HEAD]]
    if any(map(has_tests, head)):
        return Inferred("code", "its rows have tests")
    if any(has_calls(row, response is not None) for row in head):
        return Inferred("calls", "its rows have tools or gold calls")
    has_gold = schema.columns.answer or any(has_column(row, "answer") or read_options(row) for row in head)
    if own_grader and not has_gold:
        return _infer([], ())  # a grader needs no answer, so no other column is taken for one
    examples = [example for rows in files for example in _examples(rows, schema.fitted(rows, response))]
    # Several responses to one question are one example of its answer.
    by_question = {(example.question or at, example.answers): example for at, example in enumerate(examples)}
    distinct = list(by_question.values())
    inferred = _infer(distinct, _labels(examples))
    if inferred.name == "text" and not own_grader:
        _require_short_answers(distinct)
    return inferred


def find_labels(files: Files, schema: Schema, response: str | None = None) -> tuple[str, ...]:
    return _labels(example for rows in files for example in _examples(rows, schema.fitted(rows, response)))


def _require_short_answers(examples: list[_Example]) -> None:
    prose = [each for each in examples if is_prose(each.answers[0])]
    prose = [each for each in prose if not isinstance(structure(each.answers[0]), dict | list)]
    if len(prose) > len(examples) / 2:
        raise InputError(
            f"{prose[0].where}: {prose[0].column} is a long text, which hardly any reply will match. Name a column of "
            "short answers with data.columns.answer=NAME, give your own grader, or set task=text to match it whole."
        )


def _examples(rows: Sequence[Row], schema: Schema) -> Iterator[_Example]:
    for row in rows:
        question = ""
        with suppress(InputError):
            question = schema.question(row)[1]
        with suppress(InputError):
            has_options = bool(read_options(row) or shuffled_options(row, schema.columns.answer, ""))
            cell = read_answers(row, "answer", schema.columns.answer, _spelled, schema.answer_lists)
            name, answers = cell or ("", ())
            if answers or has_options:
                yield _Example(row.where, question, name, answers, has_options)


def _spelled(row: Row, cell: Cell) -> str:
    return (verbatim if isinstance(cell.value, dict | list) else text)(row, cell)


def _labels(examples: Iterable[_Example]) -> tuple[str, ...]:
    """Returns the commonest spelling of each, sorted, so that the order of the rows changes nothing."""
    spellings: dict[tuple[str, ...], str] = {}
    counts = Counter(answer for example in examples for answer in example.answers)
    for answer, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0].swapcase())):
        spellings.setdefault(label_words(answer), " ".join(answer.split()))
    return tuple(sorted(spellings.values(), key=lambda label: (label.isdigit() and len(label), label.casefold())))


def _infer(examples: list[_Example], labels: tuple[str, ...]) -> Inferred:
    if not examples:
        return Inferred("text", "it has no gold answers")
    if all(example.has_options for example in examples):
        return Inferred("choice", "its rows have options")
    if any(example.has_options for example in examples):
        return Inferred("math", "some of its rows have options, and only this task grades those beside others")
    if _are_letters(examples):
        return Inferred("choice", "its gold answers are the letters of options")
    if _are_labels(examples, labels):
        return Inferred("label", f"its gold answers are {len(labels)} labels", labels)
    numeric = _share(_is_math(example) for example in examples if not MISSING.fullmatch(example.answers[0]))
    if numeric >= (0.5 if _share(_calculates(example.question) for example in examples) > 0.5 else _MATH_SHARE):
        return Inferred("math", "its gold answers are numbers or formulas")
    return Inferred("text", "its gold answers are varied text")


def _are_letters(examples: list[_Example]) -> bool:
    """Letters may also be grades, or the symbols of elements."""
    if not all(_LETTERS.fullmatch(answer) for example in examples for answer in example.answers):
        return False
    listed = _share(_lists_options(example.question) for example in examples)
    return listed > 0.5 or not names_labels(examples[0].column)


def _lists_options(question: str) -> bool:
    return {"a", "b"} <= set(re.findall(r"(?<!\w)([ab])[.):]", question.lower()))


def _are_labels(examples: list[_Example], labels: tuple[str, ...]) -> bool:
    keys, named = set(map(label_words, labels)), names_labels(examples[0].column)
    if not 2 <= len(labels) <= MAX_LABELS or any(count_words(label) > _MOST_WORDS or "{" in label for label in labels):
        return False
    if keys <= _YES_NO:
        return True
    # With a name such as `category` a small file need not repeat its labels. Without one, facts may recur by chance.
    most = max(10, 0.8 * len(examples)) if named else min(len(examples) / 2, 2 * sqrt(len(examples)))
    if len(labels) > most:
        return False
    if all(re.fullmatch(r"-?\d{1,3}", label) for label in labels):
        return _numbers_are_labels(examples, sorted(map(int, labels)), named)
    return _share(map(_is_math, examples)) < _MATH_SHARE


def _numbers_are_labels(examples: list[_Example], numbers: list[int], named: bool) -> bool:
    """Tells ratings and classes, such as 1 to 5 on reviews, from the answers to easy sums."""
    calculating = _share(_calculates(example.question) for example in examples)
    if numbers[-1] > max(10, 2 * len(numbers)):  # codes, such as 404
        return named and calculating < 0.5 and len(numbers) <= len(examples) / 2
    if named:
        return calculating < 0.9 or numbers == [0, 1]
    asking = _share(not example.question or bool(_ASKS_A_NUMBER.search(example.question)) for example in examples)
    return calculating < 0.5 and (asking < 0.5 or (numbers == [0, 1] and bool(examples[0].question)))


def _calculates(question: str) -> bool:
    return len(_NUMBER.findall(question[:2000])) > 1


def _is_math(example: _Example) -> bool:
    """Says whether a gold answer is a number, a formula or a worked solution. A year is a fact, unless worked out."""
    answer = example.answers[0]
    if _DATE.fullmatch(answer):
        return _calculates(example.question) or (answer.isdigit() and not example.question)
    if _QUANTITY.fullmatch(answer) or damage(answer) or marked_answer(answer):
        return True
    if isinstance(structure(answer), dict):
        return False
    worded = any(len(word) > 2 and word != "and" for word in WORD.findall(answer))
    return bool(re.search(r"\\[a-z]{2}|\^", answer) or (re.search(r"[\d=+*\u03c0]", answer) and not worded))


def _share(flags: Iterable[bool]) -> float:
    counts = Counter(flags)
    return counts[True] / max(1, counts.total())
