"""One parsed command line, and the settings that it composes. Hydra and torch are imported only if needed."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from branchwise.engine.errors import InputError

if TYPE_CHECKING:
    from branchwise.flows.config.hydra_runner import HydraRunner
    from branchwise.flows.config.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Invocation:
    arguments: argparse.Namespace
    defaults: Sequence[str] = ()  # the command's own overrides

    @property
    def actions(self) -> list[str]:
        """Returns the words that precede the Hydra overrides, such as `status`."""
        return list(takewhile(lambda word: "=" not in word and not word.startswith("~"), self.arguments.overrides))

    def with_defaults(self, overrides: Sequence[str]) -> list[str]:
        from branchwise.flows.config.compose import with_defaults

        return with_defaults(() if self.arguments.config_name else self.defaults, overrides)

    def compose(self, overrides: Sequence[str]) -> list[dict[str, Any]]:
        from branchwise.flows.config.compose import compose_all

        given = self.arguments
        return compose_all(self.with_defaults(overrides), given.multirun, given.config_dir, given.config_name)

    @cached_property
    def hydra(self) -> "HydraRunner":
        from branchwise.flows.config.compose import Source
        from branchwise.flows.config.hydra_runner import HydraRunner

        given = self.arguments
        return HydraRunner(Source(given.config_dir, given.config_name), self.with_defaults(given.overrides))

    @cached_property
    def jobs(self) -> "list[Settings]":
        """Returns the settings of each combination of a multirun. A mistake in any of them stops them all."""
        configs = self.compose(self.arguments.overrides)
        from branchwise.flows.config.checks import check_command
        from branchwise.flows.config.decision import WITH_NO_TASK
        from branchwise.flows.config.settings import Settings

        command = self.arguments.command
        jobs = [Settings.parse(config, command) for config in configs]
        for settings in jobs:
            check_command(settings, command)
        for line in dict.fromkeys(settings.decided for settings in jobs if command not in WITH_NO_TASK):
            log.info("%s", line)
        if command == "evaluate" and len(jobs) == 1 and str(jobs[0].choose) and not self.arguments.config_name:
            raise InputError("choose picks among the runs of a sweep. Add --multirun and values, or use `compare`.")
        return jobs

    def check(self) -> None:
        """Finds a wrong setting, or a stored verifier that is missing, before anything slow starts."""
        for settings in self.jobs:
            if self.arguments.command in ("evaluate", "deploy") and settings.verifier.stored and not settings.url:
                from branchwise.flows.resources.verifiers import locate_verifier, verifier_digest

                verifier_digest(settings, locate_verifier(settings))

    @property
    def only_job(self) -> "Settings":
        if len(self.jobs) > 1:
            raise InputError(f"{self.arguments.command} runs one config. Leave out --multirun.")
        return self.jobs[0]
