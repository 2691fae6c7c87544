"""`quantize`: an FP8 child of a separate verifier, which takes @champion-fp8 if it scores as its parent does."""

from pathlib import Path
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.verifiers.gate import Verdict, agreement, judge_quantized
from branchwise.engine.verifiers.holdout import unseen
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.quantization import check_quantizable, quantize
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.verifiers import locate_verifier
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run
from branchwise.flows.tracking.registry import Registry, check_can_register, find
from branchwise.flows.train_prm.gate import find_gate, keep_gate
from branchwise.flows.train_prm.scoring import score_labels


@run_flow("quantize")
def quantize_flow(settings: Settings) -> Run:
    parent, gate = stage(prepare)(settings)
    settings = settings.with_verifier(uri=parent.uri)
    with open_run("quantize", f"quantize {parent.uri}", settings, parent_id=parent.identity) as run:
        if not run.finished:
            stage(check_can_register)(run.tracker)
            child, sizes = write_fp8(run, parent)
            found = compare(run, settings, parent, child, gate)
            outcome = register(run, settings, parent, judge_quantized(found, settings.gate))
            run.finish({**outcome, **sizes, **found})
    return run


def prepare(settings: Settings) -> tuple[VerifierRef, list[Labelled]]:
    if (parent := locate_verifier(settings)) is None:
        raise InputError(f"verifier={settings.verifier.kind} has no weights. Choose verifier=prm or verifier=orm.")
    check_quantizable(parent.source)
    if not (path := Path(settings.gate.path).expanduser() if settings.gate.path else find_gate(parent)):
        raise InputError(f"{parent.uri} has no solutions here to judge it on. Set gate.path to a label file.")
    return parent, unseen(read_labels(path), parent.trained_on, str(path))


@stage
def write_fp8(run: Run, parent: VerifierRef) -> tuple[VerifierRef, dict[str, float]]:
    model = run.folder / "model"
    sizes = quantize(parent.source, model, run.tracker.key)
    child = VerifierRef.at(str(model))
    if gate := find_gate(parent):
        keep_gate(gate, child)
    return child, {**sizes, "size_ratio": sizes["fp8_bytes"] / sizes["bf16_bytes"]}


@stage
def compare(
    run: Run, settings: Settings, parent: VerifierRef, child: VerifierRef, gate: list[Labelled]
) -> dict[str, float]:
    before = score_labels(settings, parent, gate, "the gate with the original")
    after = score_labels(settings, child, gate, "the gate in FP8")
    threshold = parent.card.threshold if parent.card else None
    original, quantized = (measure(gate, scored, settings.active_task, threshold) for scored in (before, after))
    run.tracker.log_metrics(original.metrics, prefix="parent/")
    run.tracker.log_metrics(quantized.metrics, prefix="gate/")
    changes = {
        f"{key}_change": quantized.metrics[key] - original.metrics[key]
        for key in ("auroc_within", "weighted_accuracy")
        if key in original.metrics
    }
    return agreement(*([each.step_scores for each in scored] for scored in (before, after))) | changes


@stage
def register(run: Run, settings: Settings, parent: VerifierRef, verdict: Verdict) -> dict[str, Any]:
    source = parent.version or find(parent.identity)
    registry = Registry(source.name if source else settings.registered_name)
    lineage = {key: value for key, value in (source.tags if source else {}).items() if key != "replaces"} | {
        "verifier_id": run.tracker.key,
        "precision": "fp8",
        "parent": source.uri if source else parent.uri,
        "gate": "passed" if verdict.passed else "refused",
    }
    version, reason = registry.add(run.folder / "model", run.tracker, lineage, verdict.reason), verdict.reason
    holder = registry.align_fp8()
    promoted = holder is not None and holder.number == version.number
    if verdict.passed and not promoted:
        reason += " Its parent is not the champion." if source else " Its parent is not registered."
    return {"name": version.name, "version": version.number, "uri": version.uri, "promoted": promoted, "reason": reason}
