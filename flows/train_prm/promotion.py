"""Gives a registered verifier the alias, unless another run has promoted a better one meanwhile."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from branchwise.engine.problem import family
from branchwise.engine.verifiers.gate import Verdict, judge
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.metrics import measure
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.tracking.registry import CHAMPION, Registry, Version
from branchwise.flows.train_prm.gate import find_gate
from branchwise.flows.train_prm.scoring import score_labels

log = logging.getLogger(__name__)


def flavor_config(settings: Settings) -> dict[str, Any]:
    """What `mlflow.pyfunc` needs to give a head the hidden states that it was trained on."""
    if settings.verifier.kind != "head":
        return {}
    model = settings.model
    name = str(Path(model.name).absolute()) if Path(model.name).exists() else model.name
    config = {"model": {"name": name, "quantize": model.quantize}, "prompt": asdict(settings.prompt)}
    return dict(json.loads(json.dumps(config)))  # YAML has no tuples


def contend(
    settings: Settings, version: Version, candidate: VerifierRef, beaten: VerifierRef | None, verdict: Verdict
) -> Verdict:
    """`verdict` is against `beaten`, which was the champion when the run began."""
    registry = Registry(version.name)
    while verdict.passed and not registry.promote(version, beaten.version if beaten else None):
        holder = registry.aliased(CHAMPION)
        if beaten := VerifierRef.at(holder.uri) if holder else None:
            log.info("%s has become the champion meanwhile, so the two are compared.", beaten.uri)
            verdict = _judge_against(settings.with_verifier(step_separator=None), candidate, beaten)
            registry.record_verdict(version, *verdict)
    return verdict


def _judge_against(settings: Settings, candidate: VerifierRef, rival: VerifierRef) -> Verdict:
    """On the solutions of both gates, to the problems that neither was trained on."""
    ours, theirs = candidate.card, rival.card
    if not (ours and theirs and (ours.kind, ours.generator_fingerprint) == (theirs.kind, theirs.generator_fingerprint)):
        return Verdict(False, f"{rival.uri} has become the champion, and is of another kind or for another generator.")
    gates = filter(None, map(find_gate, (rival, candidate)))
    seen, rows = (
        candidate.trained_on | rival.trained_on,
        dict.fromkeys(row for path in gates for row in read_labels(path)),
    )
    gate = sorted((row for row in rows if family(row.question) not in seen), key=lambda row: row.question)
    scores = (score_labels(settings, each, gate, f"both gates with {each.uri}") for each in (candidate, rival))
    return judge(*(measure(gate, scored, settings.active_task) for scored in scores))
