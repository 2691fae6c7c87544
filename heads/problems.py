"""Prints the problems that a built-in head is trained on, as JSONL: `problems.py GSM8K_TRAIN MIN MAX SHARE`.

They are GSM8K's training problems whose solutions have MIN to MAX equations. Models have seen those, so each gets other
numbers, and its answer is worked out again from its equations. Up to SHARE of the lines are Branchwise's own problems,
from their training side.
"""

import itertools
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from random import Random

from sympy import sympify

from branchwise.engine.data.builtin import builtin_problems
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.splits import is_held_out

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+")
_EQUATION = re.compile(r"<<([\d.+\-*/() ]+)=([\d.]+)>>")
_CONSTANTS = {Fraction(text) for text in ("0.01", "0.5", "1", "2", "3", "4", "7", "12", "60", "100")}  # often unsaid
_TRIES = 50

Row = dict[str, str]


def numbers(text: str) -> list[Fraction]:
    return [Fraction(number.replace(",", "")) for number in _NUMBER.findall(text)]


def rewrite(text: str, changes: dict[Fraction, Fraction]) -> str:
    def swap(match: re.Match[str]) -> str:
        [old] = numbers(match[0])
        return f"{float(changes[old]):.12g}" if old in changes else match[0]

    return _NUMBER.sub(swap, text)


def renumber(question: str, solution: str, random: Random) -> Row | None:
    """Returns None unless it is certain where each number of each equation comes from."""
    equations, given = _EQUATION.findall(solution), Counter(numbers(question))
    results = [Fraction(result) for _, result in equations]
    used = {number for expression, _ in equations for number in numbers(expression)}
    traceable = used <= {*given, *results, *_CONSTANTS} and set(results[:-1]) <= used
    distinct = len({*results} - {*given} - _CONSTANTS) == len(results)
    if not (traceable and distinct and results[-1:] == numbers(solution.rpartition("####")[2])):
        return None
    free = sorted(number for number in used - _CONSTANTS if given[number] == 1 and number.denominator == 1)
    for _ in range(_TRIES if free else 0):
        changes, lines = {number: _near(int(number), random) for number in free}, []
        changed = rewrite(question, changes)
        for (expression, _), old in zip(equations, results, strict=True):
            value = sympify(expression := rewrite(expression, changes), rational=True)
            if not (value.is_positive and (value * old.denominator).is_integer):
                break
            changes[old] = Fraction(str(value))
            lines.append(f"{expression} = {float(value):.12g}")
        else:
            if changes[results[-1]] != results[-1]:
                return {"question": changed, "answer": lines[-1].rpartition(" ")[2], "equations": "\n".join(lines)}
    return None


def _near(number: int, random: Random) -> Fraction:
    """As round as `number` is, so that the arithmetic is as hard."""
    unit = max((step for step in (5, 10, 100, 1000) if number % step == 0 and number >= 3 * step), default=1)
    return Fraction(unit * random.randint(math.ceil(0.6 * number / unit), math.floor(1.4 * number / unit)))


def problems(path: Path, min_equations: int, max_equations: int, share: float) -> Iterator[Row]:
    random, own = Random(0), builtin_problems(seed=1)
    with path.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            wanted = min_equations <= row["answer"].count("<<") <= max_equations
            if wanted and (changed := renumber(row["question"], row["answer"], random)):
                yield changed
                for problem in itertools.takewhile(lambda _: random.random() < share, own):
                    if not is_held_out(problem.question, DataConfig.test_fraction):
                        yield {"question": problem.question, "answer": problem.answer, "equations": ""}


if __name__ == "__main__":
    for problem in problems(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])):
        print(json.dumps(problem))
