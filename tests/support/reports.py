"""Finished evaluations for the report and the traces to read."""

import json
from dataclasses import asdict

from branchwise.engine import Math, Problem, Strategy
from branchwise.engine.evaluation.report import Source
from branchwise.engine.files import write_document
from branchwise.engine.search.algorithms import Beam
from support.evaluation import evaluate
from support.fakes import Rule, scripted_engine

SOLUTIONS = ["add them\nso 7", "add them\nso 8", "guess\nso 9", "doubt\nso 6"]
HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>{{7*7}}&amp;\"'\u2028\u202eevil\ud800\x00"
SHOWN = "</script><img src=x onerror=alert(1)><!--<script>{{7*7}}&amp;\"'[U+2028][U+202E]evil[U+D800][U+0000]"


def searched(folder, search=None, problems=6, budget=400, **summary):
    """A real search of a scripted model. Its verifier likes 7, which is the answer to every second problem."""
    rows = [
        Problem(f"p{n}", f"question {n}", "5" if n % 2 else "7", difficulty=f"level {n % 2}") for n in range(problems)
    ]
    verifier = Rule(lambda node: {"add them": 0.8, "so 7": 0.9}.get(node.text.strip(), 0.2))
    strategy = Strategy(search or Beam(), verifier=verifier, budget=budget, task=Math())
    found = evaluate(scripted_engine(SOLUTIONS, step_separator="\n"), rows, strategy, folder)
    what = {"strategy": folder.name, "setup": {}, "budget": budget, "seed": 0}
    write_document(folder / "summary.json", 1, what | asdict(found) | summary)
    return Source.read(folder, folder.name)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rewrite(path, change):
    """Updates each row of a JSONL file with `change(row)`."""
    path.write_text("".join(json.dumps(row | change(row)) + "\n" for row in read_rows(path)))


def step(path, tokens=4, stop="separator", **more):
    return {
        "path": list(path),
        "text": "a step\n",
        "tokens": tokens,
        "score": 0.5,
        "stop": stop,
        "pruned": False,
        **more,
    }
