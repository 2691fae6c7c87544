"""`inspect` and `grade`: a user's file, printed as JSON rows."""

import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from branchwise.engine.data.columns import Columns, columns_used, header_names, parse_problems, regrade
from branchwise.engine.data.readers import Row, field_name, read_rows
from branchwise.engine.errors import InputError
from branchwise.engine.verifiers.labels.reading import LABEL_NAMES, label_format, parse_labels
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.console import print_json

log = logging.getLogger(__name__)


def inspect(invocation: Invocation) -> None:
    named = _settings(invocation.arguments.overrides, ("question", "answer", "id"))
    encoding = named.pop("encoding", None)
    first, rows = _open(invocation.arguments.file, header_names(*named.values()) | LABEL_NAMES, encoding)
    if not named and (name := label_format(first, strict=True)):
        log.info("Read as: %s labels", name)
        for row in rows:
            for labelled in parse_labels(row):
                print_json(labelled.to_row())
        return
    columns = Columns(**named)
    log.info("Read as: %s", ", ".join(f"{role} from {name}" for role, name in columns_used(first, columns).items()))
    problems = parse_problems(rows, columns)
    for problem in problems:
        print_json({key: value for key, value in asdict(problem).items() if value is not None})
    log.info("Problems: %d", len(problems))


def grade(invocation: Invocation) -> None:
    named = _settings(invocation.arguments.overrides, ("answer", "response"))
    encoding, verdicts = named.pop("encoding", None), []
    for row, correct in regrade(_open(invocation.arguments.file, header_names(*named.values()), encoding)[1], **named):
        kept = {name: value for name, value in row.original.items() if field_name(name) != "correct"}
        print_json({**kept, "correct": correct})
        verdicts.append(correct)
    log.info("Correct: %d of %d", sum(verdicts), len(verdicts))


def _settings(overrides: Sequence[str], roles: Sequence[str]) -> dict[str, str]:
    """They are spelled as for the other commands, but read without Hydra, since no other setting applies."""
    keys, named = {f"data.columns.{role}": role for role in roles} | {"data.encoding": "encoding"}, {}
    for override in overrides:
        key, _, name = override.partition("=")
        if key not in keys or not name.strip("'\" "):
            raise InputError(f"{override!r} is not one of {', '.join(f'{key}=NAME' for key in keys)}.")
        named[keys[key]] = name.strip("'\"")
    return named


def _open(path: Path, names: Collection[str], encoding: str | None) -> tuple[Row, Iterator[Row]]:
    """The first row, and all of them. Says how the file is read, which also explains any fault further down."""
    rest = read_rows(path.expanduser(), names, encoding)
    first = next(rest)
    container, gzipped, encoding, delimiter = first.layout
    parts = [container, "gzipped" if gzipped else None, encoding, delimiter and f"delimiter {delimiter!r}"]
    log.info("Format: %s", ", ".join(filter(None, parts)))
    log.info("Columns: %.1000s", ", ".join(map(repr, first.original)))
    return first, itertools.chain([first], rest)
