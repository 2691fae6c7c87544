"""Made-up labels that a tiny model can learn: a wrong step is full of z's."""

import json
from dataclasses import replace
from itertools import cycle, product
from random import Random

from branchwise.engine.verifiers.labels.labelled import Labelled


def learnable(problems=60, solutions=6, seed=0, start=0, constant=False):
    """With `constant`, the right answer is always 7."""
    rng, rows = Random(seed), []
    words = ["".join(letters) for letters in product("bcdfghklmnprt", "aeiou", "bcdfghklmnprt", "aeiou")]
    for place, word in list(enumerate(words))[start : start + problems]:
        for number in range(solutions):
            right = number % 2 == 0
            middle = "".join(rng.choices("abcd" if right else "zzzy", k=8))
            answer = (7 if right else number) if constant else (place + number * (not right)) % 10
            steps = ("take " + "".join(rng.choices("abcd", k=3)), middle, f"{middle[:3]} {answer}")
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


def feedback_row(reply, question, solutions, index=0, answer=None):
    """A line of a gateway's record. `solutions` pairs the steps of each with its verdict, or with None."""
    nodes = []
    for number, (steps, verdict) in enumerate(solutions):
        for depth, text in enumerate(steps):
            nodes.append({"path": [number, *[0] * depth], "text": f"{text}\n", "stop": "separator"})
        nodes[-1] |= {"stop": "end_of_text"} | ({} if verdict is None else {"correct": verdict})
    tree = {"format_version": 1, "id": reply, "first_index": 0, "generator": "g", "question": question, "nodes": nodes}
    return tree | {"feedback": {"index": index, "correct": None if answer else True, "answer": answer}}


def write_record(folder, lines):
    folder.mkdir(0o700)
    write_rows(folder / "feedback-1798516191812396870.jsonl", lines).chmod(0o600)
    return folder
