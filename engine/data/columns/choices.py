"""Multiple-choice rows: the options become part of the question, and the answer becomes a letter."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, Literal, NamedTuple

from branchwise.engine.data.columns.columns import Cell, find, has_column, text
from branchwise.engine.data.readers import Row, structure
from branchwise.engine.errors import InputError
from branchwise.engine.files import short_digest

OptionsBy = Literal["text", "from_0", "from_1"]

_LABELLED = re.compile(r"\(?([A-Za-z])(?:\)|[.:](?=\s|$))\s*(.*)", re.DOTALL)
_BEFORE_A_LETTER = re.compile(r"(?<![\s,;|])[\s,;|]++(?=\(?[B-Zb-z](?:\)|[.:]\s))")
_WRONG = re.compile(r"(?:(?:incorrect|wrong)_(?:answer|option|choice)|distractor)s?_?\d*")
_OWN_COLUMNS = [
    [f"{prefix}{mark}" for mark in marks]
    for prefix in ("", "option_", "choice_", "option", "choice", "ending", "op", "answer")
    for marks in (ascii_lowercase, range(26), range(1, 27))
    if marks == ascii_lowercase or (prefix and (prefix, marks[0]) != ("answer", 1))  # those may be all right
]


class Options(NamedTuple):
    column: str
    texts: list[str]
    labels: list[str]  # the file's own, or else letters
    right: str | None = None  # its letter, where the layout itself says which

    def after(self, question: str, by_letter: bool = True) -> str:
        lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False)]
        return "\n".join([question, *lines, *["Answer with the letter of the right option."] * by_letter])


def read_options(row: Row) -> Options | None:
    cell = find(row, "choices", read=_listed) or _own_columns(row)
    if not cell and isinstance(structure(row.fields.get("answers")), list) and has_column(row, "choice"):
        cell = find(row, "choices", "answers", _listed)  # another column says which of these answers is right
    if not (cell and cell.value):
        return None
    labels, texts = ([text(row, Cell(cell.name, part)) for part in parts] for parts in zip(*cell.value, strict=True))
    if not (2 <= len(texts) <= len(ascii_uppercase) and all(texts)):
        raise InputError(
            f"{row.where}: {cell.name} must hold 2 to 26 options, none of them empty, not {texts!r:.80}. "
            'Write a list such as ["red", "blue"], or rename the column if it holds no options.'
        )
    marks = list(filter(None, map(_own_letter, texts, ascii_uppercase)))
    return Options(cell.name, [found[2] for found in marks] if len(marks) == len(texts) else texts, labels)


def shuffled_options(row: Row, column: str | None, seed: str) -> Options | None:
    """Mixes the right answer with the wrong ones, where a row has them apart."""
    if isinstance(scores := structure(row.fields.get("target_scores")), dict) and scores:
        names, best = ["target_scores"], [item for item, score in scores.items() if score == max(scores.values())]
        wrong = [item for item in scores if item not in best]
    else:
        if not (names := [name for name in row.fields if _WRONG.fullmatch(name)]):
            return None
        best = [right.value] if (right := find(row, "answer", column)) and right.value else []
        cells = [Cell(name, row.fields[name]) for name in names]
        listed = [
            [item for _, item in _listed(row, cell)] if cell.name.endswith("s") else [cell.value] for cell in cells
        ]
        wrong = [item for items in listed for value in items if (item := text(row, Cell("a wrong option", value)))]
        if len(wrong) < 2 and not (right and right.name == "correct_answer"):  # as in a set of preferences
            return None
    if len(best) != 1 or not set(wrong) - set(best):
        return None
    if len(wrong) >= len(ascii_uppercase):
        raise InputError(f"{row.where}: {', '.join(names)} can hold at most 25 wrong options.")
    texts = sorted({*best, *wrong}, key=lambda item: short_digest(f"{seed}:{item}".encode(errors="replace")))
    return Options(", ".join(names), texts, list(ascii_uppercase[: len(texts)]), ascii_uppercase[texts.index(best[0])])


def choose_letters(cases: Sequence[tuple[str, str, Options]], by: OptionsBy | None) -> list[str]:
    """Each case is a place, an answer and its options. A way of reading the answers has to fit all of them."""
    readings = {name: [read(answer, options) for _, answer, options in cases] for name, read in _READINGS.items()}
    readings = {by: readings[by]} if by else readings
    fitting = {name: [*filter(None, letters)] for name, letters in readings.items() if all(letters)}
    if not fitting:
        where, answer, options = cases[max(letters.index(None) for letters in readings.values())]
        raise InputError(
            f"{where}: the answer {answer!r:.60} does not name one of the options under {options.column}, or not in "
            "the way that the rows above do. Give its letter, or rename the column if it holds no options."
        )
    (name, letters), *others = fitting.items()
    for rival, theirs in [] if name == "labels" else others:
        if theirs != letters:
            where, answer, _ = next(case for case, a, b in zip(cases, letters, theirs, strict=True) if a != b)
            raise InputError(
                f"{where}: the answer {answer!r:.60} is ambiguous, since the answers fit both as {_MEANINGS[name]} and "
                f"as {_MEANINGS[rival]}. Set data.options_by={name} or data.options_by={rival}, or give letters."
            )
    return letters


def _listed(row: Row, cell: Cell) -> list[tuple[Any, Any]]:
    """Pairs of a label and an option."""
    value = structure(cell.value)
    if isinstance(value, str):
        lettered = _BEFORE_A_LETTER.split(value) if _own_letter(value.strip(), "A") else []
        splits = [lettered, *(value.split(mark) for mark in "\n|;")]
        value = [item for item in next((items for items in splits if len(items) > 1), [value]) if item.strip()]
    if isinstance(value, dict):
        if isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
            return list(zip(value["label"], value["text"], strict=False))
        return [(label, item) for label, item in value.items() if item is not None]
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [
        (item.get("label", label), item.get("text")) if isinstance(item, dict) else (label, item)
        for label, item in zip(ascii_uppercase + "?", items, strict=False)  # one too many, to be refused
    ]


def _own_columns(row: Row) -> Cell | None:
    for usual in _OWN_COLUMNS:
        names = list(takewhile(row.fields.__contains__, usual))
        if len(names) >= 2 and names != ["a", "b"]:  # those two are more often a question's operands
            items = [text(row, Cell(name, row.fields[name])) for name in names]
            while items and not items[-1]:
                items.pop()
            return Cell(", ".join(names), list(zip(ascii_uppercase, items, strict=False)))
    return None


def _own_letter(item: str, letter: str) -> re.Match[str] | None:
    found = _LABELLED.fullmatch(item)
    return found if found and found[1].upper() == letter else None


def _among(answer: str, items: list[str]) -> str | None:
    folded = [item.casefold() for item in items]
    if answer in items:
        return ascii_uppercase[items.index(answer)]
    return ascii_uppercase[folded.index(answer.casefold())] if answer.casefold() in folded else None


def _by_label(answer: str, options: Options) -> str | None:
    found = _LABELLED.fullmatch(answer)
    return _among(found[1] if found and (not found[2] or _among(found[2], options.texts)) else answer, options.labels)


def _by_position(first: int, answer: str, options: Options) -> str | None:
    named_from_0 = re.match(r"\w+0,", options.column)
    return None if first and named_from_0 else _among(answer, [str(first + at) for at in range(len(options.texts))])


_READINGS: dict[str, Callable[[str, Options], str | None]] = {
    "labels": _by_label,
    "text": lambda answer, options: _among(answer, options.texts) or _by_label(answer, options),
    "from_0": partial(_by_position, 0),
    "from_1": partial(_by_position, 1),
}
_MEANINGS = {"text": "the options' own text", "from_0": "positions from 0", "from_1": "positions from 1"}
