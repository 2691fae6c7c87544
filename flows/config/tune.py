"""The `tune` section of the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from branchwise.engine.errors import InputError, require_positive

MAX_MODELS, MAX_SOLUTIONS = 16, 256


@dataclass(frozen=True)
class TuneSettings:
    """`conf/config.yaml` says what each field means."""

    models: tuple[dict[str, Any], ...] = ()  # as composing leaves them: the fields of `model` that each one sets
    prompts: tuple[str, ...] = ()
    verifiers: tuple[Literal["confidence", "head", "builtin", "tests"], ...] = (
        "confidence",
        "head",
        "builtin",
        "tests",
    )
    problems: int | None = None
    solutions: int = 8
    max_tokens: int | None = None
    undecided: dict[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        require_positive("tune", problems=self.problems, max_tokens=self.max_tokens)
        if len(self.models) > MAX_MODELS:
            raise InputError(f"tune.models takes at most {MAX_MODELS} models, not {len(self.models)}.")
        if not 2 <= self.solutions <= MAX_SOLUTIONS:
            raise InputError(f"tune.solutions must be from 2 to {MAX_SOLUTIONS}, not {self.solutions}.")


def for_tuning(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the sections that each model and prompt decide anew, as the user left them.

    `verifier=head` with no `uri` asks for what `tune` does anyway, and does not mean the champion.
    """
    undecided = config["tune"].get("undecided") or {key: config[key] for key in ("prompt", "sampling", "budget")}
    verifier = config["verifier"]
    if verifier.get("kind") == "head" and not verifier.get("uri"):
        verifier = verifier | {"kind": "confidence"}
    data = config["data"] | {"shuffle": True}  # a file may be sorted, and a first round or a cap takes only a few
    return {**config, "data": data, "verifier": verifier, "tune": config["tune"] | {"undecided": undecided}}
