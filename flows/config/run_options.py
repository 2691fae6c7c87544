"""What anyone who can reach the Prefect server may choose for one run: no code, and no file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from branchwise.engine.errors import InputError
from branchwise.flows.config.reference import champion, verifier_section
from branchwise.flows.config.settings import Settings

Count = Annotated[int, Field(gt=0)]
Alias = Annotated[str, Field(pattern=r"^[\w-]+$")]


@dataclass(frozen=True)
class RunOptions:
    budget: int | None = None
    seed: int | None = None
    limit: int | None = None  # of problems
    alias: str | None = None  # of the registered verifier that the settings name

    def apply(self, config: Mapping[str, Any], command: str = "evaluate") -> Settings:
        if (config.get("cascade") or {}).get("stages") and (self.budget or self.alias):
            raise InputError("Each stage of a cascade has its own budget and verifier, so a run cannot set them.")
        given: dict[str, Any] = {
            key: x for key, x in {"budget": self.budget, "seed": self.seed}.items() if x is not None
        }
        if self.alias:
            verifier = verifier_section(config)
            if not (verifier.stored and (named := re.match(r"models:/([^@/]+)", verifier.uri or champion(config)))):
                raise InputError("alias chooses a version of a registered verifier, and these settings use none.")
            given["verifier"] = config["verifier"] | {"uri": f"models:/{named[1]}@{self.alias}"}
        given["data"] = config["data"] | ({"limit": self.limit} if self.limit else {})
        return Settings.parse({**config, **given}, command)


def is_harmless(override: str) -> bool:
    return bool(re.fullmatch(r"(budget|seed|data\.limit)=\d+", override))
