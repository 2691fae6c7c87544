"""What anyone who can reach the Prefect server may choose for one run: no code, and no file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from branchwise.engine.errors import InputError
from branchwise.flows.config.settings import Settings

Count = Annotated[int, Field(gt=0)]
Alias = Annotated[str, Field(pattern=r"^[\w-]+$")]


@dataclass(frozen=True)
class RunOptions:
    budget: int | None = None
    seed: int | None = None
    limit: int | None = None  # of problems
    alias: str | None = None  # of the registered verifier that the settings name

    def apply(self, config: Mapping[str, Any]) -> Settings:
        given = {key: value for key, value in {"budget": self.budget, "seed": self.seed}.items() if value is not None}
        settings = Settings.parse(
            {**config, **given, "data": config["data"] | ({"limit": self.limit} if self.limit else {})}
        )
        if settings.cascade.stages and (self.budget or self.alias):
            raise InputError("Each stage of a cascade has its own budget and verifier, so a run cannot set them.")
        if not self.alias:
            return settings
        named = re.match(r"models:/([^@/]+)", settings.verifier.uri or f"models:/{settings.registered_name}")
        if not (named and settings.verifier.stored):
            raise InputError("alias chooses a version of a registered verifier, and these settings use none.")
        return settings.with_verifier(uri=f"models:/{named[1]}@{self.alias}")


def is_harmless(override: str) -> bool:
    return bool(re.fullmatch(r"(budget|seed|data\.limit)=\d+", override))
