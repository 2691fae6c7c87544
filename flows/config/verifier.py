"""The `verifier` section of the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from branchwise.engine.credentials import VERIFIER_KEY_VARIABLE, require_plain_url
from branchwise.engine.errors import InputError
from branchwise.engine.verifiers.loader import VerifierConfig
from branchwise.flows.config.validation import validate

VerifierKind = Literal["none", "confidence", "head", "prm", "orm", "judge", "tests"]

MAX_WORKERS = 64
_JUDGES = "url", "served_name"


@dataclass(frozen=True)
class VerifierSettings(VerifierConfig):
    kind: VerifierKind = "confidence"
    uri: str | None = None
    workers: int | None = None
    socket: str | None = None
    criteria: str | None = None
    url: str | None = None
    served_name: str | None = None
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # for the `_target_`
    times: tuple[str | dict[str, Any], ...] = field(default=(), hash=False)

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
        require_plain_url("verifier.url", self.url, VERIFIER_KEY_VARIABLE)
        if self.url and not (self.kind == "judge" and self.uri):
            raise InputError("verifier.url is for verifier=judge, with the model's Hugging Face id in verifier.uri.")
        if self.times and (self.workers or "none" in (self.kind, *self.times)):
            raise InputError("verifier.times multiplies scores in one process. Leave out verifier.workers and none.")

    @property
    def stored(self) -> bool:
        """A `uri` is enough to choose a stored verifier, whose own card then gives the kind."""
        return self.kind in ("head", "prm", "orm") or (bool(self.uri) and self.kind != "judge")

    @property
    def factors(self) -> "list[VerifierSettings]":
        """Those of `times`: each is a kind, a class of the user's, or a whole section."""
        found = []
        for each in self.times:
            section = each if isinstance(each, dict) else {"_target_" if "." in each else "kind": each}
            found.append(factor := validate(VerifierSettings, with_options(section), "verifier.times"))
            if factor.times or factor.workers or factor.kind == "none":
                raise InputError("A factor in verifier.times has no workers or factors of its own, and is not none.")
            if factor.stored and (not factor.uri or "@" in factor.uri or factor.uri.endswith("/latest")):
                raise InputError(
                    "A trained factor in verifier.times needs a uri that cannot move: a folder or a version."
                )
        return found

    @property
    def runs_tests(self) -> bool:
        return any(each.kind == "tests" for each in (self, *self.factors))

    @property
    def own_sections(self) -> list[dict[str, Any]]:
        """The `_target_` and the options of each class of the user's."""
        return [{"_target_": each._target_, **each.options} for each in (self, *self.factors) if each._target_]


def with_options(section: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers the keys that are not ours under `options`, where there is a `_target_` to take them."""
    if not section.get("_target_"):
        return dict(section)
    # A user's class had these two names to itself before a judge took them.
    section = {key: value for key, value in section.items() if value is not None or key not in _JUDGES}
    ours = {each.name for each in fields(VerifierSettings)} - set(_JUDGES)
    options = {key: value for key, value in section.items() if key not in ours} | section.get("options", {})
    return {key: value for key, value in section.items() if key in ours} | {"options": options}
