"""From a cascade's settings to its stages, all loaded in this process."""

import json
from collections import Counter
from dataclasses import asdict, replace

import torch

from branchwise.engine.cascade import Stage, require_calibrated
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.generators import identify, load_generator
from branchwise.engine.marks import loaded
from branchwise.engine.models.checkpoint import Weights
from branchwise.engine.search.generator import Generator
from branchwise.engine.verifiers.training.devices import rank_memory
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier, verifier_digest

_GIB = 2**30


def earlier_stages(settings: Settings, last: Generator) -> list[Stage]:
    """Loads the stages before the last. Stages that name the same model share it and its cache."""
    generators, stages = {_loaded_by(settings): last}, []
    for (name, own), threshold in zip(settings.stages.items(), settings.cascade.thresholds, strict=False):
        own = own.for_serving() if settings.model.fair else own
        strategy = own.strategy(open_verifier(own.with_verifier(workers=0), locate_verifier(own)))
        require_calibrated(name, strategy.verifier)
        if (key := _loaded_by(own)) not in generators:
            generators[key] = load_generator(own.model, own.kv, own.layout)
        (engine := Engine(generators[key], own.prompt)).check(["1"], strategy)
        stages.append(Stage(name, engine, strategy, threshold))
    return stages


def check_stages(settings: Settings) -> None:
    """Refuses, before any model is loaded, a stage that cannot decide and models that do not fit together."""
    stages = settings.stages
    for name, own in list(stages.items())[:-1]:
        if not (own.verifier.stored or own.verifier._target_ or own.verifier.runs_tests):
            require_calibrated(name, None)
        locate_verifier(own)
    needed = Counter[torch.device]()
    for own in {_loaded_by(own): own for own in stages.values() if not own.model.url}.values():
        stored = sum(path.stat().st_size for path in Weights(own.model.name).paths)
        needed[own.model.placement()[0]] += stored // (2 if own.model.quantize else 1) // own.layout.ranks
    for device, size in needed.items():
        if size > (memory := rank_memory(torch.device(device.type, device.index or 0), 1)):
            raise InputError(
                f"The weights of the cascade's models take {size / _GIB:.1f} GiB together, and {device} has "
                f"{memory / _GIB:.1f}. Choose smaller ones, or give a stage its own model.devices or model.url."
            )


def pin_stages(settings: Settings) -> Settings:
    """Names each verifier's folder, so that a worker needs no registry and an alias cannot move."""
    stages = dict(settings.cascade.stages)
    for name, own in settings.stages.items():
        if stored := locate_verifier(own):
            verifier = asdict(own.with_verifier(uri=stored.location, workers=0).verifier)
            stages[name] = replace(stages[name], sections={**(stages[name].sections or {}), "verifier": verifier})
    return replace(settings, cascade=replace(settings.cascade, stages=stages))


def stages_digest(settings: Settings) -> str | None:
    """Digests the files of the stages before the last."""
    earlier = list(settings.stages.values())[:-1]
    return "; ".join(f"{identify(own.model)} {verifier_digest(own, locate_verifier(own))}" for own in earlier) or None


def _loaded_by(settings: Settings) -> object:
    return json.dumps(loaded(settings))
