"""Made-up labels that a tiny model can learn: a wrong step is full of z's."""

import json
from dataclasses import replace
from itertools import cycle, product
from random import Random

from branchwise.engine.verifiers.labels.labelled import Labelled


def learnable(problems=60, solutions=6, seed=0, start=0):
    rng, rows = Random(seed), []
    words = ["".join(letters) for letters in product("bcdfghklmnprt", "aeiou", "bcdfghklmnprt", "aeiou")]
    for word in words[start : start + problems]:
        for number in range(solutions):
            right = number % 2 == 0
            middle = "".join(rng.choices("abcd" if right else "zzzy", k=8))
            steps = ("take " + "".join(rng.choices("abcd", k=3)), middle, f"{middle[:3]} {7 if right else number}")
            rows.append(Labelled(f"count the {word}", steps, (True, right, right), correct=right))
    return rows


def shuffled(rows, seed=0):
    """Dealt evenly to each problem's right and wrong solutions: a free shuffle can keep some signal by chance."""
    rng, dealt = Random(seed), []
    for truth in (True, False):
        alike = sorted((row for row in rows if row.correct == truth), key=lambda row: (row.question, rng.random()))
        marks = zip(alike, cycle([True, False]))
        dealt += [replace(row, labels=(True, mark, mark), correct=mark) for row, mark in marks]
    return sorted(dealt, key=lambda row: row.question)


def write_rows(path, rows):
    lines = [json.dumps(row.to_row() if isinstance(row, Labelled) else row) + "\n" for row in rows]
    path.write_text("".join(lines))
    return path
