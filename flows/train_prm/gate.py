"""Chooses the solutions that a new verifier is judged on, and keeps them for the versions that follow."""

import logging
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from branchwise.engine.errors import CannotPassError
from branchwise.engine.problem import family
from branchwise.engine.verifiers.gate import MIN_MIXED_PROBLEMS, judge_perfect
from branchwise.engine.verifiers.holdout import choose_gate, hold_out, training_families
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource, write_labels
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.survey import Survey, survey, within
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.home import home
from branchwise.flows.runs.prefect_api import stage
from branchwise.flows.runs.run import Run

log = logging.getLogger(__name__)

GATE_FILE = "gate.jsonl"
_WIDEST = 0.5  # the share of the labels that the gate may grow to, if `gate.fraction` of them can show nothing
_STOPPED = "No verifier could pass the gate, so none is trained."


def find_gate(verifier: VerifierRef) -> Path | None:
    """Returns the file of the solutions that a verifier was judged on, if this machine has it."""
    places = Path(verifier.source, GATE_FILE), _private_gate(verifier)
    return next((path for path in places if path and path.exists()), None)


def keep_gate(gate: Path, verifier: VerifierRef) -> None:
    """Puts the gate beside the weights. Those are uploaded and shared, so one with clients' text stays at home."""
    if not any(row.private for row in read_labels(gate)):
        shutil.copyfile(gate, Path(verifier.source, GATE_FILE))
    elif path := _private_gate(verifier):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_labels(path, read_labels(gate))


def _private_gate(verifier: VerifierRef) -> Path | None:
    return home() / "gates" / f"{verifier.card.id}.jsonl" if verifier.card and verifier.card.id.isalnum() else None


def check_gate_size(settings: Settings, questions: Collection[str]) -> None:
    """Stops before any sampling if the problems are too few, however their solutions turn out."""
    families = set(map(family, questions))
    most = len(hold_out(families, max(settings.gate.fraction, _WIDEST), "gate"))
    if settings.gate.required and most < MIN_MIXED_PROBLEMS:
        raise CannotPassError(
            f"{_STOPPED} It needs {MIN_MIXED_PROBLEMS} families of problems, and can have only {most} of the "
            f"{len(families)} that there are for training. Give more kinds of problem, or raise train.problems."
        )


@stage
def set_gate_aside(
    run: Run, settings: Settings, labels: LabelSource, champion: VerifierRef | None, parent: VerifierRef | None
) -> tuple[list[Labelled], Survey]:
    """Returns the gate's solutions, and what is left to train on. Stops if no verifier could pass with them."""
    path, found = run.folder / GATE_FILE, survey(labels())
    if found.private:  # training leaves its tokens in the folder
        run.folder.chmod(0o700)
    if not path.exists():  # a resumed run keeps its gate, whatever has been promoted since
        spoiled = {key for other in (champion, parent) if other for key in other.trained_on}
        write_labels(path, _first_usable_gate(settings, labels, found, champion, spoiled))
    gate = list(read_labels(path))
    return gate, survey(within(labels, training_families(found.families, gate))(), "labels outside the gate")


def _first_usable_gate(
    settings: Settings, labels: LabelSource, found: Survey, champion: VerifierRef | None, spoiled: Collection[str]
) -> list[Labelled]:
    reason = ""
    for name, given, fraction in _gates_to_try(settings, champion):
        try:
            gate = choose_gate(labels, found.families, fraction, given, spoiled)
            rest = within(labels, training_families(found.families, gate))
        except CannotPassError as error:
            reason = str(error)
            continue
        if not (reason := _obstacle(gate, rest, found, settings) if settings.gate.required else ""):
            log.info("The gate is %s.", name)
            return gate
    cause = "Set gate.path to other labels." if settings.gate.path else found.likely_cause
    raise CannotPassError(f"{_STOPPED} {reason} {cause}")


def _obstacle(gate: list[Labelled], rest: LabelSource, found: Survey, settings: Settings) -> str:
    """Returns why no verifier could pass, or nothing if one could."""
    if not (perfect := judge_perfect(gate, settings.active_task, rest())).passed:
        return perfect.reason
    if found.kind == "value" and found.right + found.wrong and min(found.right, found.wrong) < MIN_MIXED_PROBLEMS:
        return "The labels have too few right or wrong solutions to learn from."
    return ""


def _gates_to_try(settings: Settings, champion: VerifierRef | None) -> Iterator[tuple[str, Path | None, float]]:
    """Yields each one's name, and its file or else its share of the labels."""
    fraction = settings.gate.fraction
    if settings.gate.path:
        yield settings.gate.path, Path(settings.gate.path).expanduser(), fraction
        return
    if champion and (inherited := find_gate(champion)):
        yield f"that of {champion.uri}", inherited, fraction
    for share in sorted({fraction, max(fraction, _WIDEST)}):
        yield f"{share:.0%} of the labels' new families of problems", None, share
