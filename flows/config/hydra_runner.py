"""Hydra's own runner, for its plug-ins, its `hydra.*` settings, `--info` and tab completion."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from branchwise.engine.credentials import BUS_VARIABLE, split_credentials
from branchwise.engine.errors import InputError
from branchwise.flows.config.compose import PACKAGE, Config, Source, explaining, parse_override, plain, quoted, upgraded

Trial = Callable[[Config, str], float]  # from a job's config and a label for it, to the objective

_USUAL_FOLDER = re.compile(r"(outputs|multirun)/\$\{now:%Y-%m-%d}/\$\{now:%H-%M-%S}")
# Unless the user has set the key: a run keeps its own config, and logs to the terminal.
_DEFAULTS = (
    ("job_logging", "hydra/job_logging=none"),
    ("hydra_logging", "hydra/hydra_logging=none"),
    ("output_subdir", "hydra.output_subdir=null"),
)


@dataclass(frozen=True)
class HydraRunner:
    source: Source
    overrides: Sequence[str]

    @cached_property
    def _fixed(self) -> list[str]:
        return [each for each in self.overrides if not parse_override(each).is_sweep_override()]

    @cached_property
    def _composed(self) -> DictConfig:
        """Composes the config with the swept settings at their defaults."""
        with explaining():
            return self.source.compose(self._fixed, with_hydra=True)

    @cached_property
    def settings(self) -> set[str]:
        """Returns the `hydra.*` keys that the user set. If there are any, Hydra must run the command."""
        with explaining():
            return self.source.hydra_settings(self._fixed)

    @property
    def multirun(self) -> bool:
        return str(self._composed.hydra.mode) == "RunMode.MULTIRUN"

    def config(self, multirun: bool) -> Config:
        """Returns the config of the whole sweep or run. Its `output` may be given as Hydra's folder."""
        section = "sweep" if multirun else "run"
        with explaining():
            keys = [str(key) for key in self._composed if key != "hydra"]
            config = upgraded(plain(OmegaConf.masked_copy(self._composed, keys)))
            written: Any = OmegaConf.to_container(self._composed.hydra)
            if not _USUAL_FOLDER.fullmatch(written[section]["dir"]):
                if config["output"]:
                    raise InputError(f"output and hydra.{section}.dir both name the folder. Set one of them.")
                config["output"] = self._composed.hydra[section].dir
        if isinstance(written["sweeper"].get("direction"), list):
            raise InputError("A sweep has one objective, accuracy. Limit its cost with choose.max_gflop.")
        if any(split_credentials(kv["bus"] or "")[1] for kv in (config["kv"], config["verifier"]["kv"])):
            raise InputError(f"Hydra would store the password in kv.bus. Put it in {BUS_VARIABLE} instead.")
        return config

    def run(self, trial: Trial, folder: Path, multirun: bool) -> None:
        """A launcher may pickle `trial`, and call it in other processes."""
        given, own = (
            self.source.for_hydra(self.overrides),
            [text for key, text in _DEFAULTS if key not in self.settings],
        )

        def job(config: DictConfig) -> float:
            about = HydraConfig.get()
            swept = [each.partition("=") for each in about.overrides.task if each not in given][:3]
            label = [f"#{about.job.num}", *(f"{key}={value:.12}" for key, _, value in swept)] if multirun else []
            return trial(upgraded(plain(config)) | {"output": about.runtime.output_dir}, " ".join(label))

        if "direction" in self._composed.hydra.sweeper and not any("sweeper.direction=" in each for each in given):
            own.append("hydra.sweeper.direction=maximize")
        literal = quoted(str(folder).replace("${", r"\${"))
        self._main(job, [*own, *given, f"hydra.{'sweep' if multirun else 'run'}.dir={literal}", *["-m"] * multirun])

    def inspect(self, *flags: str) -> None:
        """Has Hydra answer a flag that only prints something."""
        with explaining():
            self._main(lambda _: None, [*self.source.for_hydra(self.overrides), *flags])

    def complete(self, action: str) -> None:
        self._main(lambda _: None, ["--shell-completion", action])

    def _main(self, job: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
        path = self.source.place if self.source.name else f"pkg://{PACKAGE}"
        main = hydra.main(path, self.source.name or "config", version_base="1.3")(job)
        sys.argv = ["branchwise", *arguments]  # the only way in
        os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, and do not exit
        with explaining():
            main()
