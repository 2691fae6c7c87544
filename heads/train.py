"""Trains the heads of verifier=builtin: `train.py GSM8K_TRAIN.jsonl [MODEL ...]`, in a folder of its own.

It takes about 80 minutes on two cores with AVX-512, and the same command resumes it. A head that fails its gate is not
saved. docs/results.md has the commands for SmolLM2-360M's head, which has learned from that model alone.
"""

import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pools import Pool

from branchwise.engine.problem import family
from branchwise.engine.verifiers.builtin import FOLDER
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.gate import judge
from branchwise.engine.verifiers.head_training import CrossFit, cross_fit
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import Scored
from branchwise.engine.verifiers.threshold import calibrate_threshold
from branchwise.flows.resources.models import load_engine

# Each pool with layers gets a head. The boxed prompt gives steps as long as paragraphs.
POOLS = (
    Pool("smollm3-3b", "small", (3, 8), (0, 420), 4, layers=(21, 27)),
    Pool("olmo-2-1b", "boxed", (2, 6), (900, 1400), 4, layers=(10, 12)),
    Pool("smollm2-1.7b", "small", (2, 5), (0, 500), 4, layers=(18,), builtin_share=0.08),
    Pool("granite-3.1-1b", "boxed", (2, 5), (1400, 1560), 3),
)
_FOREIGN_PROBLEMS = 160  # of each other pool, so that a head cannot take its own model's style for correctness


def train(pool: Pool) -> None:
    """The gate is the model's own samples, and the threshold is for every model's. Scores are cross-validated."""
    own, settings = list(pool.labels()), pool.settings
    foreign = [row for other in POOLS if other != pool for row in pool.read(other, _FOREIGN_PROBLEMS)]
    engine, rows = load_engine(settings), [*own, *foreign]
    card = Card(
        "head",
        "step",
        settings.prompt.step_separator,
        tuple(sorted({family(row.question) for row in rows})),
        generator=engine.generator.name,
        generator_fingerprint=engine.generator.fingerprint,
        layers=pool.layers,
        task=settings.task,
        prompt=asdict(settings.prompt),
    )
    fitted = cross_fit(rows.__iter__, card, engine)
    threshold = calibrate_threshold(rows, _scored(fitted, rows))
    report = measure(own, _scored(fitted, own), settings.active_task, threshold)
    verdict = judge(report, None)
    print(pool.model, verdict.reason, {"threshold": threshold} | report.metrics)
    if verdict.passed:
        fitted.head.card = replace(fitted.head.card, threshold=threshold)
        fitted.head.save(FOLDER / pool.model)


def _scored(fitted: CrossFit, rows: Sequence[Labelled]) -> list[Scored]:
    found = []
    for row in rows:
        head = fitted.without(row.question)
        found.append(Scored(list(map(head.step.chance, row.encodings)), head.path.chance(row.encodings[-1])))
    return found


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("branchwise").setLevel(logging.INFO)
    gsm8k, *models = sys.argv[1:]
    for each in POOLS:
        each.sample(Path(gsm8k))
    for each in POOLS:
        if each.layers and each.model in (models or [each.model]):
            train(each)
