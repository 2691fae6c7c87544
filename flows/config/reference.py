"""Finds the stored verifiers that a config names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.run import FORMAT_VERSION as RUN_VERSION
from branchwise.engine.files import read_document
from branchwise.engine.models.checkpoint import is_quantized
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.search.decision import Training, target_of
from branchwise.engine.verifiers.builtin import BUILTIN, FOLDER, builtin_head
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.labels.record import is_record, newest_feedback
from branchwise.engine.verifiers.loader import verifier_identity
from branchwise.flows.config.validation import validate
from branchwise.flows.config.verifier import VerifierSettings, with_options

if TYPE_CHECKING:
    from branchwise.flows.tracking.registry import Version


@dataclass(frozen=True)
class VerifierRef:
    """A verifier, with any alias resolved, so that one run uses one version."""

    source: str  # a folder or a Hugging Face id
    card: Card | None
    version: "Version | None"

    @classmethod
    def at(cls, uri: str) -> "VerifierRef":
        if not uri.startswith("models:"):
            source = str(Path(uri).expanduser()) if uri.startswith("~") else uri
            return cls(source, Card.find(Path(source)), None)
        from branchwise.flows.tracking.registry import resolve  # `solve` runs without MLflow unless it is asked for

        version = resolve(uri)
        folder = version.folder()
        return cls(str(folder), Card.find(folder), version)

    @property
    def uri(self) -> str:
        if self.version:
            return self.version.uri
        return BUILTIN if Path(self.source).parent == FOLDER else self.source

    @property
    def location(self) -> str:
        """Returns `source` for a process in another folder."""
        return str(Path(self.source).absolute()) if Path(self.source).exists() else self.source

    @property
    def identity(self) -> str:
        return self.card.id if self.card else self.uri

    @cached_property
    def digest(self) -> str:
        """Digests its files, which can be replaced under the same `identity`."""
        return verifier_identity(self.source)

    @property
    def trained_on(self) -> frozenset[str]:
        return frozenset(self.card.trained_on if self.card else ())

    @property
    def separate(self) -> bool:
        """Whether it is a model of its own, and not a head on the generator."""
        return not (self.card and self.card.kind == "head")

    @property
    def quantized(self) -> bool:
        return self.separate and is_quantized(self.source)

    @property
    def training(self) -> Training:
        return self.card.training if self.card else Training()


def locate(uri: str, generator: ModelConfig) -> VerifierRef:
    return VerifierRef.at(str(builtin_head(generator.name)) if uri == BUILTIN else uri)


def short_name(model: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(model).expanduser().absolute().name.lower()).removesuffix("-instruct")


def verifier_section(config: Mapping[str, Any]) -> VerifierSettings:
    return validate(VerifierSettings, with_options(config["verifier"]), "verifier")


def champion(config: Mapping[str, Any]) -> str:
    usual = f"{short_name(str(config['model']['name']))}-{config['verifier']['kind']}"
    return f"models:/{config['registry']['name'] or usual}@champion"


def trainings(config: Mapping[str, Any], command: str) -> list[Training]:
    """Returns what the command's verifiers were trained under. One that cannot be found is reported when it loads."""
    section, model = verifier_section(config), validate(ModelConfig, config["model"], "model")

    def found(*uris: str | None) -> Iterator[Training]:
        for uri in filter(None, uris):
            with suppress(InputError):
                yield locate(uri, model).training

    stored = [each.uri for each in (section, *section.factors) if each.stored]
    if command not in ("train-prm", "pipeline"):
        return list(found(*(uri or champion(config) for uri in stored)))
    # These make a new verifier. It follows its labels, or with nothing else to go by, the champion.
    given, labels = [each for each in found(config["train"]["init"], *stored) if each.task], config["labels"]["path"]
    if not labels:
        return given
    with suppress(InputError):
        if origin := _origin(path := Path(labels).expanduser()):
            return [*given, origin]
        if not (config["data"]["path"] or config["task"].get("_target_")):
            given += [replace(each, binding=False) for each in found(champion(config)) if each.task]
        if is_record(path) and not given:  # an early one, from when every gateway's default was math
            return [Training(binding=False)]
    return given


def _origin(labels: Path) -> Training | None:
    """Returns what labels were written under, if they are a gateway's record, or lie in the folder of their run."""
    if is_record(labels):
        settings = newest_feedback(labels)
    elif labels.name in ("labels.jsonl", "trees.jsonl") and (state := labels.with_name("run.json")).exists():
        settings = read_document(state, RUN_VERSION).get("identity", {})
    else:
        return None
    if not settings.get("prompt"):
        return None
    task = settings.get("task") or {}
    return Training(
        task if task.get("_target_") else {"_target_": target_of("math")}, settings["prompt"], binding=False
    )
