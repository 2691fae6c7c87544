"""What `features` times: each command and route, with a small input and a large one."""

import json
import shlex
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from branchwise.engine.data.builtin import builtin_problems


class Size(NamedTuple):
    name: str
    problems: int  # that a model solves
    rows: int  # in a file that no model reads
    formulas: int  # rows of multiple choice among formulas
    budget: int  # of one search
    training: int  # problems


SMALL, LARGE = Size("small", 1, 10, 10, 384, 8), Size("large", 16, 20_000, 300, 2048, 24)

_QUESTION = "Ann has 3 bags of 4 pears and eats 5. How many are left?"
_SEARCH = "model.name={model} task=math prompt=small"
_EVALUATE = f"{_SEARCH} data.limit={{problems}}"
_TRAIN = f"train-prm {_SEARCH} gate.required=false gate.fraction=0.3"
_ENGINE = """
import sys
from branchwise.engine import BestOfN, Engine, Math, Strategy
Engine.load(sys.argv[1], "small").solve(sys.argv[2], Strategy(BestOfN(), budget=int(sys.argv[3]), task=Math()))
"""
_FLOWS = "import sys; from branchwise.flows import api; api.evaluate(sys.argv[1:])"


class Command(NamedTuple):
    """`{run}` numbers a command's runs, so `head-1` is what the second run of `train-prm head` left."""

    words: str
    after: str = ""  # the command whose outputs it reads
    script: str = ""  # that Python runs in place of `branchwise`

    def arguments(self, model: str, size: Size, run: int) -> list[str]:
        values = size._asdict() | {"model": model, "run": run, "question": _QUESTION}
        program = ["-c", self.script] if self.script else ["-m", "branchwise.flows"]
        return [*program, *(word.format(**values) for word in shlex.split(self.words))]


COMMANDS = {
    "help": Command("--help"),
    "solve": Command(f"solve {{question}} {_SEARCH} budget={{budget}}"),
    "evaluate": Command(f"evaluate {_EVALUATE} output=evaluated-{{run}}"),
    "sweep": Command(f"evaluate --multirun {_EVALUATE} search=best_of_n budget=192,384"),
    "compare": Command("compare evaluated-{run} --report report.html", after="evaluate"),
    "inspect": Command("inspect math-{name}.jsonl"),
    "grade": Command("grade math-{name}.jsonl task=math"),
    "grade choice": Command("grade choice-{name}.jsonl task=choice"),
    "plan": Command("plan model.name={model} plan.depth={problems}"),
    "train-prm head": Command(f"{_TRAIN} verifier=head train.problems={{training}} output=head-{{run}}"),
    "score": Command(
        "score head-{run}/labels.jsonl model.name={model} verifier.uri=head-1/model", after="train-prm head"
    ),
    "train-prm prm": Command(
        f"{_TRAIN} verifier=prm train.backbone={{model}} train.epochs=1 labels.path=head-{{run}}/labels.jsonl "
        "output=prm-{run}",
        after="train-prm head",
    ),
    "quantize": Command("quantize verifier.uri=prm-{run}/model", after="train-prm prm"),
    "engine API": Command("{model} {question} {budget}", script=_ENGINE),
    "flows API": Command(_EVALUATE, script=_FLOWS),
}


def serve_command(model: str, port: int) -> list[str]:
    return Command(f"serve {_SEARCH} verifier=head verifier.uri=head-1/model serve.port={port}").arguments(
        model, SMALL, 0
    )


def route_bodies(size: Size, run: int) -> dict[str, dict[str, Any] | None]:
    """Each run has questions of its own, so that no cache has them."""
    *earlier, question = (each.question for each in islice(builtin_problems(100 + run), size.problems))
    text = " ".join([*earlier, question])
    return {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], "budget": size.budget},
        "/v1/completions": {"prompt": text, "max_tokens": 32, "budget": size.budget},
        "/v1/score": {"question": question, "steps": [*earlier, "The answer is 1."]},
        "/v1/models": None,
        "/metrics": None,
    }


def write_inputs(folder: Path) -> None:
    folder.mkdir()
    for size in (SMALL, LARGE):
        for kind, rows in (("math", islice(_arithmetic(), size.rows)), ("choice", islice(_formulas(), size.formulas))):
            (folder / f"{kind}-{size.name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _arithmetic() -> Iterator[dict[str, str]]:
    for problem in builtin_problems(99):
        response = f"{problem.question}\nSo that leaves {problem.answer} of them.\nThe answer is {problem.answer}."
        yield {"question": problem.question, "answer": problem.answer, "response": response}


def _formulas() -> Iterator[dict[str, str]]:
    """A third of the replies each give a letter, an option's text and a number that is no option."""
    random = Random(0)
    while True:
        a, b, c = random.sample(range(2, 99), 3)
        options = [rf"\frac{{\sqrt{{{a}}}}}{{{b}}}", rf"{a}x^2 + {c}", rf"\frac{{{b}\pi}}{{{c}}}", rf"\ln({a}x) - {b}"]
        listed = "\n".join(f"{letter}. ${text}$" for letter, text in zip("ABCD", options, strict=True))
        said = random.choice([random.choice("ABCD"), f"${random.choice(options)}$", str(c)])
        yield {"question": f"Which is it?\n{listed}", "answer": "B", "response": f"The answer is {said}."}
