"""From the command's settings to each model and prompt that `tune` tries, and from a candidate back to settings."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from branchwise.engine.concurrency import Done, WorkItem, map_locally
from branchwise.engine.errors import InputError
from branchwise.engine.models import checkpoint
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.algorithms import Greedy
from branchwise.engine.search.decision import name_of
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.tuning.candidates import Candidate
from branchwise.engine.tuning.pool import Setup
from branchwise.engine.tuning.sampler import CONFIDENCE, GIVEN, HEAD, NONE
from branchwise.engine.verifiers.builtin import BUILTIN
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head_training import CrossFit, cross_fit
from branchwise.engine.verifiers.labels.labelled import LabelSource
from branchwise.flows.config.cascade import STAGE_SECTIONS, CascadeSettings, StageSettings
from branchwise.flows.config.checks import advice
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.decision import AUTO
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.tune import TuneSettings
from branchwise.flows.config.verifier import VerifierSettings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.models import load_engine, make_room_for
from branchwise.flows.resources.replicas import sampler_for, submit_to_pool
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier

log = logging.getLogger(__name__)

HEADS = "heads"  # a folder of the run's

_PRESETS = "small", "boxed", "choice", "label", "short", "code", "chat", "thinking"
_OTHER_PROMPTS = {"math": ("small", "boxed"), "choice": ("short",), "text": ("chat",)}  # beside the task's own
_MOST_SEEN = 0.1  # of the problems' families, that a built-in head may have been trained on. Those are left out


def with_later_changes(settings: Settings) -> Settings:
    """A stored config has sections both as they were left and as they were decided. What was changed since is set."""
    undecided, now = dict(settings.tune.undecided or {}), asdict(settings)
    then = asdict(Settings.parse(now | undecided | {"decided": None}))
    for key in "prompt", "sampling":
        undecided[key] = undecided[key] | {name: own for name, own in now[key].items() if own != then[key][name]}
    if now["budget"] != then["budget"]:
        undecided["budget"] = now["budget"]
    return replace(settings, tune=replace(settings.tune, undecided=undecided))


def each_setup(settings: Settings, problems: Sequence[Problem]) -> dict[str, Settings]:
    """Returns each model with each prompt that suits it, by name. Its verifier is the given one, if it has one."""
    found: dict[str, Settings] = {}
    for model in _each_model(settings):
        for own in _with_each_prompt(settings, model):
            if (own := _with_verifiers(own, problems)) not in found.values():
                name = f"{own.model_name}-{_prompt_name(own.prompt)}"
                found[f"{name}-{len(found) + 1}" if name in found else name] = own
    return found


def open_setup(name: str, own: Settings, problems: Sequence[Problem], head_id: str) -> Setup:
    """Its model is loaded whenever it has work to do, so that one is held at a time."""
    prompt = _prompt_name(own.prompt)
    label = f"{own.model_name}{name.removeprefix(f'{own.model_name}-{prompt}')} (prompt {prompt})"
    strategy = Strategy(Greedy(), budget=own.budget, vote=own.vote, aggregation=own.aggregation)
    strategy = replace(strategy, sampling=own.sampling, seed=own.seed, task=own.active_task)
    given = _given_name(own.verifier)
    verifiers = (*(each for each in own.tune.verifiers if each in (CONFIDENCE, HEAD)), *[GIVEN] * bool(given))
    fit = partial(_fit_head, own, head_id) if HEAD in verifiers else None
    return Setup(name, label, own.prompt, strategy, partial(_sample_all, own, label, problems), verifiers, given, fit)


def settings_of(stages: Sequence[Candidate], setups: Mapping[str, Settings], folder: Path) -> Settings:
    """Returns the settings that run a candidate, or a cascade of them. `folder` is the run's."""
    *earlier, last = alone = [_alone(stage, setups[stage.setup], folder) for stage in stages]
    if not earlier:
        return last
    sections = ({key: config[key] for key in STAGE_SECTIONS} for config in map(asdict, alone))
    named = zip(("first", "last"), stages, sections, strict=True)
    cascade = {name: StageSettings((), stage.threshold, own) for name, stage, own in named}
    serve = max((each.serve for each in alone), key=lambda serve: serve.max_budget)
    return replace(last, cascade=CascadeSettings(cascade, last.cascade.max_loss), serve=serve)


def _alone(candidate: Candidate, own: Settings, folder: Path) -> Settings:
    verifier = {
        NONE: VerifierSettings(kind="none"),
        CONFIDENCE: VerifierSettings(kind="confidence"),
        HEAD: VerifierSettings(kind="head", uri=str(folder / HEADS / candidate.setup)),
        GIVEN: own.verifier,
    }[candidate.verifier]
    algorithm: Any = candidate.algorithm
    return replace(
        own,
        search={"_target_": f"branchwise.engine.{type(algorithm).__name__}", **asdict(algorithm)},
        verifier=verifier,
        budget=candidate.budget,
        vote="majority" if candidate.verifier == NONE else own.vote,
        data=replace(own.data, split="test"),
        serve=replace(own.serve, max_budget=max(own.serve.max_budget, candidate.budget)),
        tune=TuneSettings(),
    )


def _each_model(settings: Settings) -> list[dict[str, Any]]:
    """Each runs as the command's model does, but a server knows it by its own name, and chooses its precision."""
    shared, on_a_server = asdict(settings.model), {"quantize": None, "dtype": "auto"}
    models = [{"served_name": None} | (on_a_server if own.get("url") else {}) | own for own in settings.tune.models]
    return [shared | own for own in models or [{}]]


def _with_each_prompt(settings: Settings, model: Mapping[str, Any]) -> Iterator[Settings]:
    """The fields that the user has set are kept in every prompt. One who has set its wording gets no other."""
    undecided = settings.tune.undecided or {}
    given = {key: value for key, value in undecided["prompt"].items() if value != AUTO}

    def under(**sections: Mapping[str, Any]) -> Settings:
        return Settings.parse(asdict(settings) | undecided | sections | {"model": model, "decided": None})

    def under_preset(name: str) -> Settings:
        prompt = asdict(Prompt.preset(name)) | given
        usual, its = (compose_all(overrides)[0]["sampling"] for overrides in ([], [f"prompt={name}"]))
        changed = {key: own for key, own in undecided["sampling"].items() if own != usual.get(key)}
        return under(prompt=prompt, sampling=its | changed)

    has_wording = bool(given.keys() & {"system", "examples"})
    if settings.tune.prompts:
        if has_wording:
            raise InputError(
                "tune.prompts lists the prompts to try, and a prompt is set too. Leave out one of the two."
            )
        yield from map(under_preset, settings.tune.prompts)
        return
    yield (first := under())
    if has_wording or first.prompt.json_schema is not None:
        return
    thinking = ["thinking"] if "thinking" not in given and _thinks(first) else []
    for name in (*_OTHER_PROMPTS.get(name_of(settings.task), ()), *thinking):
        if name == _prompt_name(first.prompt):
            continue
        try:
            obstacles = advice(own := under_preset(name))
        except InputError as error:  # as when the user's verifier was trained under another
            obstacles = [str(error)]
        if obstacles:
            log.warning("%s is not tried with the prompt %s. %s", first.model_name, name, " ".join(obstacles))
        else:
            yield own


def _thinks(own: Settings) -> bool:
    """A chat API does not tell."""
    if own.model.api == "chat":
        return False
    hf = checkpoint.read_tokenizer(own.model.name)
    return Tokenizer(hf, max(hf.get_vocab().values()) + 1).thinks(None)


def _prompt_name(prompt: Prompt) -> str:
    def wording(each: Prompt) -> object:
        return each.system, each.examples, each.thinking

    return next((name for name in _PRESETS if wording(Prompt.preset(name)) == wording(prompt)), "own")


def _with_verifiers(own: Settings, problems: Sequence[Problem]) -> Settings:
    """A verifier that the user has set is the only one. Otherwise the list keeps those that this setup can use."""
    if own.verifier.kind == "none" or _given_name(own.verifier):
        if stored := locate_verifier(own):  # an alias may move while this runs
            own = own.with_verifier(uri=stored.uri if stored.version or stored.uri == BUILTIN else stored.location)
        return replace(own, tune=replace(own.tune, verifiers=()))
    wanted = tuple(each for each in own.tune.verifiers if not (own.model.url and each in (HEAD, BUILTIN)))
    own = replace(own, tune=replace(own.tune, verifiers=wanted))
    if "tests" in wanted and name_of(own.task) == "code" and all(each.public is not None for each in problems):
        return own.with_verifier(kind="tests")
    if BUILTIN in wanted and _suits(builtin := own.with_verifier(kind="head", uri=BUILTIN), problems):
        return builtin
    return own


def _suits(builtin: Settings, problems: Sequence[Problem]) -> bool:
    try:
        stored = locate_verifier(builtin)
    except InputError:  # none ships for this model, task or prompt
        return False
    assert stored is not None and stored.card is not None  # noqa: PT018
    families = {family(each.question) for each in problems}
    reads_the_layers = builtin.train.layers in (None, stored.card.layers)
    return reads_the_layers and len(families & stored.trained_on) <= _MOST_SEEN * len(families)


def _given_name(verifier: VerifierSettings) -> str:
    if verifier.is_plain_confidence or verifier.kind == "none":
        return ""
    return "the built-in head" if verifier.uri == BUILTIN else "the tests" if verifier.runs_tests else "your verifier"


def _sample_all(own: Settings, label: str, problems: Sequence[Problem], items: Iterable[WorkItem], done: Done) -> None:
    stored, items, finished = locate_verifier(own), list(items), 0
    if own.pooled:
        map_tasks = submit_to_pool("sample", own, problems, stored)
    else:
        make_room_for(own)
        sampler = sampler_for(own, engine := load_engine(own), open_verifier(own, stored))
        engine.check((each.question for each in problems), sampler.strategy)
        map_tasks = partial(map_locally, sampler.sample, own.concurrency)
    with showing_progress(label) as progress:

        def save(*result: Any) -> None:
            nonlocal finished
            done(*result)
            progress(finished := finished + 1, len(items))

        map_tasks(items, save)


def _fit_head(
    own: Settings, head_id: str, labels: LabelSource, families: Sequence[str], layers: Sequence[int]
) -> CrossFit:
    engine = load_engine(own)
    card = Card(
        "head",
        "value",
        own.prompt.step_separator,
        tuple(families),
        generator=engine.generator.name,
        generator_fingerprint=engine.generator.fingerprint,
        layers=tuple(layers),
        id=head_id,
        task=own.task,
        prompt=asdict(own.prompt),
    )
    return cross_fit(labels, card, engine)
