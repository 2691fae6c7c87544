"""Chooses the trees that a report holds, so that its size does not depend on the number of problems."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.report.source import Source
from branchwise.engine.evaluation.report.trees import Row, view
from branchwise.engine.evaluation.run import TREES, read_predictions

MAX_PROBLEMS = 30  # per run
MAX_STEPS = 400  # per tree
MAX_BYTES = 4_000_000  # for all the embedded trees together


def embedded(value: Any) -> str:
    """Returns ASCII JSON with no `<`, which is safe inside a script element."""
    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False)


def sample(sources: Sequence[Source]) -> list[list[dict[str, Any]]]:
    """Returns each run's trees. Runs on the same data show the same problems, within equal shares of `MAX_BYTES`."""
    groups: dict[str, list[Evaluation]] = {}
    for run, _ in sources:
        groups.setdefault(run.summary["data_digest"], []).append(run)
    wanted = {digest: _choose(runs) for digest, runs in groups.items()}
    share = MAX_BYTES // len(sources)
    found = []
    for source in sources:
        try:
            found.append(_trees(source, wanted[source.evaluation.summary["data_digest"]], share))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The {TREES} of {source.evaluation.name} is damaged: {first_line(error)}.") from None
    return found


def _choose(runs: Sequence[Evaluation]) -> list[str]:
    """Picks problems round-robin: one that the runs disagree on, one that all get right, and one that all get wrong."""

    def with_verdicts(verdicts: set[bool]) -> Iterator[str]:
        return (key for key in runs[0].correct if {run.correct.get(key) for run in runs} == verdicts)

    turns = chain.from_iterable(zip_longest(*map(with_verdicts, ({True, False}, {True}, {False}))))
    return list(islice((key for key in turns if key is not None), MAX_PROBLEMS))


def _trees(source: Source, wanted: Sequence[str], share: int) -> list[dict[str, Any]]:
    if not (source.folder / TREES).exists():
        return []
    views = {}
    with (source.folder / TREES).open(encoding="utf-8") as lines:
        for prediction, line in zip(read_predictions(source.folder), lines, strict=True):
            if prediction["id"] in wanted:
                if (tree := json.loads(line))["id"] != prediction["id"]:
                    raise ValueError("its rows are not those of the predictions")
                # A third, so that there is room for a problem of each kind.
                views[prediction["id"]] = _fit(prediction, tree, source.evaluation.summary.get("page_size"), share // 3)
    kept = []
    for key in filter(views.__contains__, wanted):
        if (size := len(embedded(views[key])) + 1) <= share:
            kept.append(views[key])
            share -= size
    return kept


def _fit(prediction: Row, tree: Row, page_size: int | None, room: int) -> dict[str, Any]:
    most = min(MAX_STEPS, len(tree["nodes"]))
    while len(embedded(found := view(prediction, tree["nodes"], page_size, most))) > room and most > 1:
        most //= 2
    return found
