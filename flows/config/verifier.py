"""The `verifier` section of the config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from branchwise.engine.errors import InputError
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.marks import Decisive, Neutral
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.verifiers.loader import VerifierConfig
from branchwise.flows.config.validation import validate

VerifierKind = Literal["none", "confidence", "head", "prm", "orm", "judge", "tests"]

MAX_WORKERS = 64
_SERVER_KEYS = "url", "api", "served_name"  # of a judge. A user's class may call a server too, so it gets them


@dataclass(frozen=True)
class VerifierKV(KVConfig):
    """The size of this pool changes results, since steps beyond it get no score."""

    pages: Decisive[int | None] = None
    memory_gb: Decisive[float | None] = None
    page_size: Decisive[int] = 16


@dataclass(frozen=True)
class VerifierSettings(VerifierConfig):
    kind: Decisive[VerifierKind] = "confidence"
    uri: Decisive[str | None] = None
    workers: Neutral[int | None] = None
    socket: Neutral[str | None] = None
    criteria: Decisive[str | None] = None
    kv: VerifierKV = field(default_factory=VerifierKV)
    _target_: Decisive[str | None] = None
    options: Decisive[dict[str, Any]] = field(default_factory=dict, hash=False)  # for the `_target_`
    times: Decisive[tuple[str | dict[str, Any], ...]] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.workers or 0) <= MAX_WORKERS:
            raise InputError(f"verifier.workers must be from 0 to {MAX_WORKERS}, not {self.workers}.")
        if self.kind in ("none", "tests") and self.uri:
            raise InputError(f"verifier={self.kind} loads nothing, and verifier.uri is set. Remove one of them.")
        if self._target_ and (self.uri or self.kind != "confidence"):
            raise InputError("verifier._target_ names the whole verifier. Leave out verifier=KIND and verifier.uri.")
        if self.criteria and self.kind != "judge":
            raise InputError("verifier.criteria is for verifier=judge.")
        if self.url and not (self.kind == "judge" and self.uri):
            raise InputError("verifier.url is for verifier=judge, with the model's name in verifier.uri.")
        if self.times and (self.workers or "none" in (self.kind, *self.times)):
            raise InputError("verifier.times multiplies scores in one process. Leave out verifier.workers and none.")

    @property
    def stored(self) -> bool:
        """A `uri` is enough to choose a stored verifier, whose own card then gives the kind."""
        return self.kind in ("head", "prm", "orm") or (bool(self.uri) and self.kind != "judge")

    @property
    def is_plain_confidence(self) -> bool:
        """Whether it is the default, which needs nothing but the generator."""
        return self.kind == "confidence" and not (self.uri or self._target_ or self.times)

    @property
    def factors(self) -> "list[VerifierSettings]":
        """Returns the verifiers in `times`. Each is a kind, a class of the user's, or a whole section."""
        found = []
        for each in self.times:
            section = each if isinstance(each, dict) else {"_target_" if "." in each else "kind": each}
            factor = validate(VerifierSettings, with_options(section) | {"fair": self.fair}, "verifier.times")
            found.append(factor)
            if factor.times or factor.workers or factor.kind == "none":
                raise InputError("A factor in verifier.times has no workers or factors of its own, and is not none.")
            if factor.stored and (not factor.uri or "@" in factor.uri or factor.uri.endswith("/latest")):
                raise InputError(
                    "A trained factor in verifier.times needs a uri that cannot move: a folder or a version."
                )
        return found

    @property
    def judge_model(self) -> ModelConfig:
        return self.model(os.path.expanduser(str(self.uri)))  # noqa: PTH111 (keeps "./")

    @property
    def runs_tests(self) -> bool:
        return any(each.kind == "tests" for each in (self, *self.factors))

    @property
    def own_sections(self) -> list[dict[str, Any]]:
        """Returns the `_target_` and the options of each class of the user's."""
        return [{"_target_": each._target_, **each.options} for each in (self, *self.factors) if each._target_]


def with_options(section: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers the keys that are not ours under `options`, where there is a `_target_` to take them."""
    if not section.get("_target_"):
        return dict(section)
    section = {key: value for key, value in section.items() if value is not None or key not in _SERVER_KEYS}
    ours = {each.name for each in fields(VerifierSettings)} - set(_SERVER_KEYS)
    options = {key: value for key, value in section.items() if key not in ours} | section.get("options", {})
    return {key: value for key, value in section.items() if key in ours} | {"options": options}
