"""One parsed command line, and the settings that it composes. Hydra and torch are imported only if needed."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from branchwise.engine.errors import InputError

if TYPE_CHECKING:
    from branchwise.flows.config.settings import Settings


@dataclass(frozen=True)
class Invocation:
    arguments: argparse.Namespace
    defaults: Sequence[str] = ()  # the command's own overrides

    @property
    def actions(self) -> list[str]:
        """The words that precede the Hydra overrides, such as `status`."""
        return list(takewhile(lambda word: "=" not in word and not word.startswith("~"), self.arguments.overrides))

    def compose(self, overrides: Sequence[str]) -> list[dict[str, Any]]:
        """The command's own overrides come first. They would outrank a recipe or a whole config, and so give way."""
        from branchwise.flows.config.compose import compose_all

        given = self.arguments
        whole = given.config_name or any(word.startswith("recipe=") for word in given.overrides)
        return compose_all(
            [*(() if whole else self.defaults), *overrides], given.multirun, given.config_dir, given.config_name
        )

    @cached_property
    def jobs(self) -> "list[Settings]":
        """One for each combination of a multirun. A mistake in any of them stops them all now."""
        configs = self.compose(self.arguments.overrides)
        from branchwise.flows.config.settings import Settings

        jobs, command = [Settings.parse(config) for config in configs], self.arguments.command
        if command != "evaluate" and any(settings.url for settings in jobs):
            raise InputError(f"url is for evaluate, and {command} would not use it. Leave it out.")
        if command not in ("solve", "evaluate", "serve", "deploy") and any(each.cascade.stages for each in jobs):
            raise InputError(f"cascade is for solve, evaluate, serve and deploy, and {command} would not use it.")
        return jobs

    @property
    def only_job(self) -> "Settings":
        if len(self.jobs) > 1:
            raise InputError(f"{self.arguments.command} runs one config. Leave out --multirun.")
        return self.jobs[0]
