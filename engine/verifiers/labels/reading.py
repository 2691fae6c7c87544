"""Reads label files: TRL stepwise, PRM800K, Math-Shepherd, ProcessBench, and the trees that `evaluate` leaves."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from branchwise.engine.data.readers import Row, clean_text, read_rows, structure
from branchwise.engine.errors import InputError
from branchwise.engine.search.node import Stop, with_stated
from branchwise.engine.tasks.math import is_correct
from branchwise.engine.verifiers.labels.labelled import FORMAT_VERSION, Labelled
from branchwise.engine.verifiers.labels.record import NodePath, feedback_trees, is_record

Fields = dict[str, Any]

MAX_STEPS = 1000
_MARKS = {"true": True, "1": True, "1.0": True, "+": True, "false": False, "0": False, "0.0": False, "-": False}
_SHEPHERD_TAG = "\u043a\u0438"
_NESTED = {"completions", "labels", "soft_labels", "steps", "nodes", "question", "label"}


def read_labels(path: Path) -> Iterator[Labelled]:
    """A folder is a gateway's record."""
    for row in feedback_trees(path) if is_record(path) else read_rows(path, LABEL_NAMES):
        yield from parse_labels(row)


def label_format(row: Row, strict: bool = False) -> str | None:
    """Problem files have a `label` beside a `question` or an `input` too. `strict` tells them apart by the values."""
    name = next((name for name, (columns, _) in _FORMATS.items() if columns <= row.fields.keys()), None)
    if strict and name == "PRM800K" and not isinstance(_fields(row)["label"], dict):
        return None
    return None if strict and name == "Math-Shepherd" and _SHEPHERD_TAG not in str(row.fields["input"]) else name


def parse_labels(row: Row) -> list[Labelled]:
    if (name := label_format(row)) is None:
        known = "; ".join(f"{name}: {', '.join(sorted(columns))}" for name, (columns, _) in _FORMATS.items())
        raise InputError(f"{row.where} has the fields {', '.join(row.fields)}, which fit no label format ({known}).")
    try:
        if int(row.fields.get("format_version") or 0) > FORMAT_VERSION:
            raise ValueError("a later release wrote it, so upgrade Branchwise")
        return [_checked(labelled) for labelled in _FORMATS[name][1](_fields(row))]
    except KeyError as error:
        raise InputError(f"{row.where} is not a valid {name} row: it has no {error}.") from None
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise InputError(f"{row.where} is not a valid {name} row: {error}.") from None


def _fields(row: Row) -> Fields:
    """A table spells its lists out as text, and has an empty cell for null."""
    if not row.layout.delimiter:
        return row.fields
    cells = {name: cell.strip() or None for name, cell in row.fields.items()}
    return {name: structure(cell) if name in _NESTED else cell for name, cell in cells.items()}


def _checked(row: Labelled) -> Labelled:
    if not 0 < len(row.steps) <= MAX_STEPS:
        raise ValueError(f"it has {len(row.steps)} steps, and must have from 1 to {MAX_STEPS}")
    for marks in (row.labels, row.values):
        if marks is not None and len(marks) != len(row.steps):
            raise ValueError(f"it has {len(row.steps)} steps and {len(marks)} labels")
    if not all(isinstance(text, str) and text.strip() for text in (row.question, *row.steps)):
        raise ValueError("its question and each of its steps must be text that is not empty")
    if not all(value is None or 0 <= value <= 1 for value in row.values or ()):
        raise ValueError("soft labels must be from 0 to 1")
    if row.kind not in ("step", "value"):
        raise ValueError(f"label_kind must be step or value, not {row.kind!r}")
    return replace(row, question=clean_text(row.question), steps=tuple(map(clean_text, row.steps)))


def _items(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{value!r:.40} is not a list")
    return tuple(value)


def _mark(value: Any) -> bool | None:
    if value is not None and str(value).strip().lower() not in _MARKS:
        raise ValueError(f"the label {value!r:.40} is neither true nor false")
    return None if value is None else _MARKS[str(value).strip().lower()]


def _trl(fields: Fields) -> Iterator[Labelled]:
    labels, values = tuple(map(_mark, _items(fields["labels"]))), fields.get("soft_labels")
    implied = False if False in labels else labels[-1] if labels else None
    kind: Any = fields.get("label_kind") or "step"
    generator = fields.get("generator") if fields.get("source") == "model-labelled" else None
    yield Labelled(
        question=fields["prompt"],
        steps=_items(fields["completions"]),
        labels=labels,
        kind=kind,
        values=None if values is None else _items(values),
        correct=_mark(fields.get("correct", implied)),
        finished=_mark(fields.get("finished")) is not False,
        generator=generator,
        cue=clean_text(fields.get("cue") or ""),
        sampled_text=fields.get("sampled_text"),
        # The first release did not mark its clients' text, so a row that looks as that did is taken for it.
        private=bool(_mark(fields.get("private", kind == "value" and generator is not None))),
    )


def _prm800k(fields: Fields) -> Iterator[Labelled]:
    """The chosen path, and each rated alternative after its unlabelled prefix. A neutral rating counts as right."""
    question, path = fields["question"]["problem"], list[tuple[str, bool | None]]()
    for step in fields["label"]["steps"]:
        rated = [
            (option["text"], None if option["rating"] is None or option.get("flagged") else option["rating"] >= 0)
            for option in step["completions"] or ()
        ]
        for index, (text, label) in enumerate(rated):
            if index != step["chosen_completion"] and label is not None and text.strip():
                steps, labels = (*(text for text, _ in path), text), (*[None] * len(path), label)
                yield Labelled(question, steps, labels, correct=None if label else False, finished=False)
        written = step.get("human_completion")
        if step["chosen_completion"] is not None:
            taken = rated[step["chosen_completion"]]
        elif written:
            taken = written["text"] if isinstance(written, dict) else written, True
        else:
            break
        if taken[0].strip():
            path.append(taken)
    if path:
        solved = fields["label"].get("finish_reason") == "solution"
        steps, labels = zip(*path, strict=True)
        yield Labelled(question, steps, labels, correct=True if solved else None, finished=solved)


def _math_shepherd(fields: Fields) -> Iterator[Labelled]:
    """`label` is `input` with + or - in place of each step's tag."""
    *pieces, _ = fields["input"].split(_SHEPHERD_TAG)
    labels, at = [], 0
    for piece in pieces:
        if not fields["label"].startswith(piece, at):
            raise ValueError("its input and its label differ in more than the tags")
        at += len(piece) + 1
        labels.append(_mark(fields["label"][at - 1 : at]))
    if not pieces or "Step 1:" not in pieces[0]:
        raise ValueError("it has no tagged 'Step 1:'")
    question, _, pieces[0] = pieces[0].partition("Step 1:")
    steps = tuple(re.sub(r"^\s*Step \d+:", "", piece) for piece in pieces)
    yield Labelled(question, steps, tuple(labels), correct=labels[-1])


def _processbench(fields: Fields) -> Iterator[Labelled]:
    steps, wrong = _items(fields["steps"]), int(fields["label"])
    if not -1 <= wrong < len(steps):
        raise ValueError(f"it has {len(steps)} steps, and names step {wrong} as the first wrong one")
    labels = tuple(True if wrong < 0 or i < wrong else False if i == wrong else None for i in range(len(steps)))
    yield Labelled(fields["problem"], steps, labels, correct=wrong < 0)


def tree_verdicts(tree: Mapping[str, Any]) -> dict[NodePath, bool]:
    """Says whether each finished solution is right. Of a served tree, it has only those that feedback has labelled."""
    texts, verdicts = {tuple(node["path"]): node["text"] for node in tree["nodes"]}, {}
    for node in (node for node in tree["nodes"] if Stop(node["stop"]).finished):
        end, given = tuple(node["path"]), node.get("correct")
        if not (text := "".join(texts[end[:depth]] for depth in range(1, len(end) + 1))).strip():
            continue
        if given is None and "feedback" not in tree:  # earlier releases stored no verdicts for mathematics
            answered = with_stated(text, node.get("cue") or "")
            given = any(is_correct(gold, answered) for gold in tree.get("answers") or [tree["answer"]])
        if given is not None:
            verdicts[end] = bool(given)
    return verdicts


def _search_tree(fields: Fields) -> Iterator[Labelled]:
    """One row a finished solution. A step's value is the share of right ones among the solutions through it."""
    texts, ends = {tuple(node["path"]): node["text"] for node in fields["nodes"]}, tree_verdicts(fields)
    paths = [[end[:depth] for depth in range(1, len(end) + 1) if texts[end[:depth]].strip()] for end in ends]
    cues, verdicts = {tuple(node["path"]): node.get("cue") or "" for node in fields["nodes"]}, ends.values()
    through: dict[tuple[int, ...], list[bool]] = defaultdict(list)
    for path, correct in zip(paths, verdicts, strict=True):
        for step in path:
            through[step].append(correct)
    value = {step: sum(outcomes) / len(outcomes) for step, outcomes in through.items()}
    for end, path, correct in zip(ends, paths, verdicts, strict=True):
        steps, values = tuple(texts[step] for step in path), tuple(value[step] for step in path)
        labels = tuple(share > 0 for share in values)
        yield Labelled(
            fields["question"], steps, labels, "value", values, correct, generator=fields["generator"], cue=cues[end]
        )


def _served_tree(fields: Fields) -> Iterator[Labelled]:
    """The solutions that feedback has labelled. Clients wrote the requests, so one that cannot teach is passed over."""
    for row in _search_tree(fields):
        if row.question.strip() and len(row.steps) <= MAX_STEPS:
            yield replace(row, private=True)


_FORMATS: dict[str, tuple[set[str], Callable[[Fields], Iterator[Labelled]]]] = {
    "TRL stepwise": ({"prompt", "completions", "labels"}, _trl),
    "ProcessBench": ({"problem", "steps", "label"}, _processbench),
    "PRM800K": ({"question", "label"}, _prm800k),
    "Math-Shepherd": ({"input", "label"}, _math_shepherd),
    "search tree": ({"question", "answer", "nodes"}, _search_tree),
    "served tree with feedback": ({"question", "feedback", "nodes"}, _served_tree),
}
LABEL_NAMES = frozenset(name for columns, _ in _FORMATS.values() for name in columns)
