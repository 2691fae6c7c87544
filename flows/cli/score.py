"""`score`: a label file's solutions, with a verifier's score for each step."""

import logging

from branchwise.engine.errors import InputError
from branchwise.engine.problem import family
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.console import print_json, showing_progress
from branchwise.flows.resources.models import load_engine, locate_verifier, other_steps
from branchwise.flows.resources.verifiers import open_verifier

log = logging.getLogger(__name__)


def main(invocation: Invocation) -> None:
    settings, threshold = invocation.only_job, invocation.arguments.threshold
    if not 0 < threshold < 1:
        raise InputError(f"--threshold must lie between 0 and 1, not {threshold}.")
    sections = settings.verifier, *settings.verifier.factors
    for each in sections:
        if each.kind in ("none", "confidence", "tests") and not (each.stored or each._target_):
            raise InputError(f"verifier={each.kind} cannot score given solutions. Choose head, prm, orm or judge.")
    rows = list(read_labels(invocation.arguments.file.expanduser()))
    verifier = open_verifier(settings, stored := locate_verifier(settings))
    assert verifier is not None
    engine = None
    if verifier.taps or any(each.kind == "judge" and not each.uri for each in sections):
        verifier.check((engine := load_engine(settings)).generator)
    for warning in other_steps(settings, stored):
        log.warning("%s", warning)
    if seen := sum(family(row.question) in verifier.trained_on for row in rows):
        log.warning("The verifier was trained on the problems of %d of these %d solutions.", seen, len(rows))

    with showing_progress("Scoring") as progress:
        scored = score_solutions(verifier, engine, rows, progress, settings.aggregation)
    for row, own in zip(rows, scored, strict=True):
        print_json(row.to_row() | own._asdict())
    if cut := sum(own.step_scores[-1] is None for row, own in zip(rows, scored, strict=True) if row.finished):
        log.warning("%d solutions have no score for their last step. They may exceed the verifier's context.", cut)
    for name, value in measure(rows, scored, settings.active_task, threshold).metrics.items():
        log.info("%s: %.6g", name, value)
