"""`train-prm`: label, train, judge, register, and promote the new verifier only if the gate lets it through."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

import torch

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write
from branchwise.engine.search.decision import name_of
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.verifiers.card import Card, Kind
from branchwise.engine.verifiers.gate import Verdict, judge
from branchwise.engine.verifiers.head import choose_layers
from branchwise.engine.verifiers.head_training import cross_fit
from branchwise.engine.verifiers.holdout import unseen
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.record import is_record
from branchwise.engine.verifiers.labels.survey import Survey, within
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.threshold import calibrate_threshold
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.devices import first_device
from branchwise.engine.verifiers.training.launcher import check_trainable, train_reward_model
from branchwise.flows.config.params import HEAD_SETTINGS
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.inputs import plugin_digest
from branchwise.flows.resources.models import load_engine, unload
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run
from branchwise.flows.tracking.registry import CHAMPION, Registry, check_can_register
from branchwise.flows.train_prm.gate import GATE_FILE, check_gate_size, find_gate, keep_gate, set_gate_aside
from branchwise.flows.train_prm.labels import check_labels, collect_labels, training_problems, without_evaluation
from branchwise.flows.train_prm.promotion import contend, flavor_config
from branchwise.flows.train_prm.scoring import plot_calibration, score_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Inputs:
    digests: dict[str, str | None]
    champion: VerifierRef | None
    parent: VerifierRef | None  # to start from
    backbone: str


@run_flow("train-prm")
def train_prm_flow(settings: Settings) -> Run:
    inputs = stage(prepare)(settings)
    source = Path(settings.labels.path).name if settings.labels.path else settings.data.name
    name, parent = f"train {settings.registered_name} on {source}", inputs.parent.identity if inputs.parent else None
    contents = {**inputs.digests, "parent_id": parent, "plugins": plugin_digest(settings, "grader")}
    with open_run("train-prm", name, settings, **contents) as run:
        if not run.finished:
            stage(check_can_register)(run.tracker, settings.registered_name)
            labels, evaluated = without_evaluation(settings, collect_labels(run, settings))
            gate, trained = set_gate_aside(run, settings, labels, inputs.champion, inputs.parent)
            tests = _test_sets(settings, trained.families | (inputs.parent.trained_on if inputs.parent else set()))
            candidate = train(run, settings, inputs, labels, trained)
            held_out, training = {"gate": gate, **tests}, within(labels, trained.families)
            verdict, figures = measure_and_judge(run, settings, candidate, inputs.champion, held_out, training)
            outcome = register(run, settings, inputs, trained, verdict)
            counts = {
                "training_solutions": trained.solutions,
                "evaluation_problems_left_out": 0 if settings.data.split == "all" else len(evaluated),
                "evaluation_problems_trained_on": sum(key in trained.families for key in evaluated),
            }
            run.finish({**outcome, **counts, **figures})
            shutil.rmtree(run.folder / "training", ignore_errors=True)  # optimizer state, several times the model
    return run


def prepare(settings: Settings) -> _Inputs:
    """Raises now what the settings would raise after hours of training."""
    kind, config = settings.verifier.kind, settings.train
    if kind not in get_args(Kind):
        raise InputError(f"verifier={kind} has nothing to train. Choose verifier=head, prm or orm.")
    if settings.verifier.uri:
        raise InputError("train-prm makes a new verifier. To start from another, set train.init, not verifier.uri.")
    if kind == "head" and config.init:
        raise InputError("A head is fitted afresh in seconds, and takes no train.init. Did you mean verifier=prm?")
    for path in filter(None, (settings.gate.path, *_test_files(settings).values())):
        sum(1 for _ in read_labels(Path(path).expanduser()))
    parent = VerifierRef.at(config.init) if config.init else None
    if parent and parent.card and parent.card.kind == "head":
        raise InputError(f"train.init={config.init} is a head, and a separate model cannot start from one.")
    backbone = parent.source if parent else config.backbone or settings.model.name
    if kind != "head":
        check_trainable(backbone, config, training_device(settings))
    digests = check_labels(settings)
    version = Registry(settings.registered_name).aliased(CHAMPION)
    champion = VerifierRef.at(version.uri) if version else None
    if champion and (champion.card is None or champion.card.kind != kind):
        raise InputError(f"The champion {champion.uri} is not a {kind}. Choose another registry.name for this one.")
    if champion and champion.card and champion.card.task:
        theirs, ours = name_of(champion.card.task), name_of(settings.task)
        if theirs != ours and not (settings.labels.path and "auto" in (theirs, ours)):
            raise InputError(
                f"The champion {champion.uri} has learned the task {theirs}, and this one would learn {ours}. "
                "Give this task a registry.name of its own."
            )
    if not (settings.labels.path or settings.gate.path or (champion and find_gate(champion))):
        check_gate_size(settings, [problem.question for problem in training_problems(settings)])
    if kind == "head":
        generator = load_engine(settings).generator
        choose_layers(generator, config.layers)
        digests["generator_identity"] = generator.identity
        if champion and champion.card and champion.card.generator_fingerprint != generator.fingerprint:
            raise InputError(f"The champion {champion.uri} reads another generator. Choose another registry.name.")
    return _Inputs(digests, champion, parent, backbone)


def training_device(settings: Settings) -> torch.device:
    """The verifier's if that is set, or else the generator's, unless that means the GPUs of Ray's workers."""
    own, generators = settings.verifier.devices, settings.model.devices
    if own != "auto" or (settings.cluster.kind == "ray" and generators == "cuda"):
        return first_device(own, settings.train.ranks, "verifier.devices")
    return first_device(generators, settings.train.ranks, "model.devices")


def warn_of_unused(config: TrainConfig, kinds: Collection[str]) -> None:
    defaults = asdict(TrainConfig())
    unused = [
        f"train.{key}" for key, value in asdict(config).items() if value != defaults[key] and key not in HEAD_SETTINGS
    ]
    if unused and not {"prm", "orm"} & set(kinds):
        log.warning("Only verifier=prm and verifier=orm use %s.", ", ".join(unused))


@stage
def train(run: Run, settings: Settings, inputs: _Inputs, labels: LabelSource, trained: Survey) -> VerifierRef:
    kind, model = cast(Kind, settings.verifier.kind), run.folder / "model"
    separator = (kind != "head" and settings.verifier.step_separator) or settings.prompt.step_separator
    # The run's key, so that a resumed run finds the version that it may have registered already.
    card = Card(kind, trained.kind, separator, tuple(sorted(trained.families)), id=run.tracker.key)
    # Imported labels do not say what they were written under, so a default is not put on the card as if they did.
    imported = settings.labels.path and not is_record(Path(settings.labels.path).expanduser())
    unknown = imported and name_of(settings.task) == "auto"
    unread = unknown and kind != "head" and settings.prompt == Prompt.preset("chat")
    card = replace(card, task=None if unknown else settings.task, prompt=None if unread else asdict(settings.prompt))
    with showing_progress(f"Training the {kind}") as progress:
        if kind == "head":
            engine = load_engine(settings)
            generator, layers = engine.generator, choose_layers(engine.generator, settings.train.layers)
            card = replace(card, generator=generator.name, generator_fingerprint=generator.fingerprint, layers=layers)
            cross_fit(labels, card, engine, settings.train.soft, progress).head.save(model)
        else:

            def on_step(step: int, steps: int, losses: dict[str, float]) -> None:
                run.tracker.log_metrics(losses, step)
                progress(step, steps)

            unload()
            card, work = replace(card, format="trl"), run.folder / "training"
            config, device = settings.train, training_device(settings)
            exported = train_reward_model(labels, card, inputs.backbone, config, settings.seed, work, on_step, device)
            if parent := inputs.parent:  # it has seen whatever its parent has
                seen = tuple(sorted(trained.families | parent.trained_on))
                replace(card, parent=parent.identity, trained_on=seen).save(exported)
            with atomic_write(model) as scratch:
                exported.rename(scratch)
    keep_gate(run.folder / GATE_FILE, candidate := VerifierRef.at(str(model)))
    return candidate


@stage
def measure_and_judge(
    run: Run,
    settings: Settings,
    candidate: VerifierRef,
    champion: VerifierRef | None,
    held_out: Mapping[str, Sequence[Labelled]],
    training: LabelSource,
) -> tuple[Verdict, dict[str, Any]]:
    """Calibrates the candidate's threshold on the gate, writes it to the card, and measures at that threshold."""
    settings = settings.with_verifier(step_separator=None)  # each is served with the one that it was trained on
    gate, task = held_out["gate"], settings.active_task
    bar = None
    if champion and champion.card:
        theirs = score_labels(settings, champion, gate, "gate with the champion")
        bar = measure(gate, theirs, task, champion.card.threshold)
    scored = {name: score_labels(settings, candidate, rows, name) for name, rows in held_out.items()}
    assert candidate.card is not None
    threshold = calibrate_threshold(gate, scored["gate"])
    replace(candidate.card, threshold=threshold).save(Path(candidate.source))
    reports = {name: measure(rows, scored[name], task, threshold, training()) for name, rows in held_out.items()}
    metrics = {name: report.metrics for name, report in reports.items()} | ({"champion": bar.metrics} if bar else {})
    for name, found in metrics.items():
        run.tracker.log_metrics(found, prefix=f"{name}/")
    plot_calibration(reports["gate"], run.folder / "calibration.png")
    run.tracker.log_files(run.folder / "calibration.png")
    return judge(reports["gate"], bar), {"threshold": threshold, "metrics": metrics}


@stage
def register(run: Run, settings: Settings, inputs: _Inputs, trained: Survey, verdict: Verdict) -> dict[str, Any]:
    lineage = {
        "kind": settings.verifier.kind,
        "verifier_id": run.tracker.key,
        "data_digest": trained.digest,
        "label_kind": trained.kind,
        "generator": ", ".join(trained.generators),
        "backbone": settings.model.name if settings.verifier.kind == "head" else inputs.backbone,
        "parent": inputs.parent.uri if inputs.parent else "",
        "gate": "passed" if verdict.passed else "refused",
    }
    registry, model = Registry(settings.registered_name), run.folder / "model"
    version = registry.add(model, run.tracker, lineage, verdict.reason, flavor_config(settings))
    promoted, reason = contend(settings, version, VerifierRef.at(str(model)), inputs.champion, verdict)
    return {"name": version.name, "version": version.number, "uri": version.uri, "promoted": promoted, "reason": reason}


def describe(summary: dict[str, Any]) -> str:
    text = f"{summary['uri']} is {'promoted' if summary['promoted'] else 'not promoted'}. {summary['reason']}"
    if left_out := summary.get("evaluation_problems_left_out"):
        text += f" {left_out} evaluation problems were left out of the labels."
    if trained_on := summary.get("evaluation_problems_trained_on"):
        text += f" It was trained on {trained_on} evaluation problems."
    return text


def _test_sets(settings: Settings, trained_on: Collection[str]) -> dict[str, list[Labelled]]:
    return {name: unseen(read_labels(path), trained_on, str(path)) for name, path in _test_files(settings).items()}


def _test_files(settings: Settings) -> dict[str, Path]:
    """By the name that their metrics go under."""
    paths = dict.fromkeys(Path(path).expanduser().absolute() for path in settings.labels.test)
    named = {f"{path.parent.name}-{path.stem}": path for path in paths}
    if len(named) < len(paths):
        raise InputError(
            "Two files of labels.test have the same stem and folder name, as would their metrics. Rename one."
        )
    return named
