"""`inspect` and `grade`: a user's file, printed as JSON rows."""

import itertools
import json
from dataclasses import asdict
from pathlib import Path

from branchwise.engine.answers import is_correct
from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.reading import Columns, gold_answer, parse_problems
from branchwise.engine.prm.labels.reading import label_format, parse_labels
from branchwise.engine.rows import read_rows


def inspect(path: Path) -> None:
    rest = read_rows(path)
    first = next(rest)
    rows = itertools.chain([first], rest)
    if label_format(first):
        for row in rows:
            for labelled in parse_labels(row):
                print(json.dumps(labelled.to_row()))
    else:
        for problem in parse_problems(rows, Columns()):
            print(json.dumps(asdict(problem)))


def grade(path: Path) -> None:
    for row in read_rows(path):
        if "response" not in row.fields:
            raise InputError(f"{row.where} has no response column: found {', '.join(row.fields)}. Add one.")
        response = row.fields["response"]
        correct = is_correct(gold_answer(row), "" if response is None else str(response))
        print(json.dumps({**row.original, "correct": correct}, default=str))
