"""`score`: a label file's solutions, with a verifier's score for each step."""

import logging

from branchwise.engine.errors import InputError
from branchwise.engine.problem import family
from branchwise.engine.search.decision import name_of
from branchwise.engine.verifiers.fit import misfit
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.engine.verifiers.threshold import UNCALIBRATED, first_error
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.console import print_json, showing_progress
from branchwise.flows.resources.models import load_engine
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier, trained_factors

log = logging.getLogger(__name__)


def main(invocation: Invocation) -> None:
    settings, threshold = invocation.only_job, invocation.arguments.threshold
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"--threshold must lie between 0 and 1, not {threshold}.")
    sections = settings.verifier, *settings.verifier.factors
    for each in sections:
        if each.kind in ("none", "confidence", "tests") and not (each.stored or each._target_):
            raise InputError(f"verifier={each.kind} cannot score given solutions. Choose head, prm, orm or judge.")
    rows = list(read_labels(invocation.arguments.file.expanduser()))
    stored = locate_verifier(settings)
    knows_task = any(each.training.task for each in (stored, *trained_factors(settings)) if each)
    if knows_task and not invocation.arguments.any_task and (reason := misfit(rows, settings.active_task)):
        raise InputError(
            f"The verifier was trained on the task {name_of(settings.task)}, and most of these solutions {reason}. "
            "Train a verifier for them, or add --any-task to measure how this one carries over."
        )
    verifier = open_verifier(settings, stored)
    assert verifier is not None
    threshold, engine = threshold or verifier.threshold, None
    if verifier.taps or any(each.kind == "judge" and not each.uri for each in sections):
        verifier.check((engine := load_engine(settings)).generator)

    with showing_progress("Scoring") as progress:
        scored = score_solutions(verifier, engine, rows, progress, settings.aggregation)
    for row, own in zip(rows, scored, strict=True):
        print_json(row.to_row() | own._asdict() | first_error(own, threshold))
    if cut := sum(own.step_scores[-1] is None for row, own in zip(rows, scored, strict=True) if row.finished):
        log.warning("%d solutions have no score for their last step. They may exceed the verifier's context.", cut)
    fresh = [index for index, row in enumerate(rows) if family(row.question) not in verifier.trained_on]
    if seen := len(rows) - len(fresh):
        log.info("The metrics leave out %d of the %d solutions, whose problems it was trained on.", seen, len(rows))
    report = measure([rows[at] for at in fresh], [scored[at] for at in fresh], settings.active_task, threshold)
    for name, value in {"threshold": threshold or UNCALIBRATED, **report.metrics}.items():
        log.info("%s: %.6g", name, value)
