"""From Hydra overrides to plain, resolved configs."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from branchwise.engine.credentials import BUS_VARIABLE, split_credentials
from branchwise.engine.errors import InputError, first_line
from branchwise.flows.config.cascade import STAGE_SECTIONS
from branchwise.flows.config.stored import migrated

Config = dict[str, Any]

MAX_JOBS = 1000
FORMAT_VERSION = 2  # of a stored config. In 1 no task meant math, and there was no cue
PACKAGE = "branchwise.conf"
_OWN_KEYS = ("search", "prompt", "task", "grader", "tags")  # sections whose keys depend on the choice
_EXPERIMENT = "_experiment_"  # stands in for the setting, which Hydra would take for a user's group of that name


class Source(NamedTuple):
    """Where configs come from. `folder` holds the user's own config groups, and the primary config `name`."""

    folder: Path | None = None
    name: str | None = None

    @property
    def place(self) -> str:
        return str((self.folder or Path()).absolute())

    def get_group_options(self, group: str, **_: Any) -> list[str]:
        return sorted(self.presets(group))

    def presets(self, group: str) -> dict[str, Path]:
        """Returns a group's files by name. One of the user's takes the place of ours."""
        folders = Path(str(files(PACKAGE))), *([self.folder] if self.folder else [])
        return {path.stem: path for folder in folders for path in (folder / group).glob("*.yaml")}

    def for_hydra(self, overrides: Sequence[str]) -> list[str]:
        """Returns the overrides as Hydra must get them, with one search path for the user's configs and ours."""
        parsed, primary = list(map(parse_override, overrides)), Path(self.place, f"{self.name}.yaml")
        paths = [f"pkg://{PACKAGE}"] if self.name else [f"file://{self.place}"] if self.folder else []
        if given := [each.value() for each in parsed if each.key_or_group == "hydra.searchpath"]:
            paths += OmegaConf.create({"paths": given[-1]}).paths
        elif self.name and primary.is_file():
            paths += OmegaConf.select(OmegaConf.load(primary), "hydra.searchpath", default=[])
        rest = [self._spelled(each) for each in parsed if each.key_or_group != "hydra.searchpath"]
        return [f"hydra.searchpath=[{','.join(map(quoted, paths))}]", *rest]

    def _spelled(self, override: Override) -> str:
        line = str(override.input_line)
        if line.startswith("task."):  # its keys depend on a task that may be still to be decided
            return f"++{line}"
        if not (line.startswith("experiment=") and (presets := self.get_group_options("experiment"))):
            return line
        if override.is_sweep_override() or override.value() in presets:
            return line if self.name else f"+{line}"
        return f"+{_EXPERIMENT}{line.removeprefix('experiment')}"

    def compose(self, overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
        if self.folder and not self.folder.is_dir():
            raise InputError(f"The config folder {self.folder} does not exist. Check --config-dir.")
        start: Any = initialize_config_dir if self.name else initialize_config_module
        with start(self.place if self.name else PACKAGE, version_base="1.3"):
            return compose(self.name or "config", self.for_hydra(overrides), return_hydra_config=with_hydra)

    def hydra_settings(self, overrides: Sequence[str]) -> set[str]:
        """Returns the keys under `hydra` that the user has set, on the command line or in a file."""
        if not (self.folder or self.name or any("hydra" in each for each in overrides)):
            return set()
        own, usual = _hydra_section(self.compose(overrides, True)), _hydra_section(Source().compose([], True))
        return {key for key in own if own[key] != usual.get(key)}


def _hydra_section(config: DictConfig) -> dict[str, Any]:
    """Returns the `hydra` section, without what Hydra fills in for each composition."""
    section: Any = OmegaConf.to_container(config.hydra)
    for key in ("name", "config_name", "override_dirname"):
        del section["job"][key]
    return {key: value for key, value in section.items() if key not in ("overrides", "runtime", "searchpath")}


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise InputError(_explain(error)) from None


def compose_all(
    overrides: Sequence[str], multirun: bool = False, folder: Path | None = None, name: str | None = None
) -> list[Config]:
    """Returns one config for each job. Jobs that name the same `output` get numbered folders in it."""
    source = Source(folder, name)
    with explaining():
        jobs = _jobs(overrides, multirun, source)
        configs = _without_credentials([_with_models(_with_stages(job, source), source) for job in jobs])
    outputs = {line for job in jobs for line in job if line.lstrip("+").startswith("output=")}
    for number, config in enumerate(configs):
        if multirun and config.get("output") and len(outputs) <= 1:
            config["output"] = str(Path(str(config["output"]), str(number)))
    return configs


def with_defaults(defaults: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """A command's own overrides come first. They would outrank a recipe, and so give way to one."""
    return [*(() if any(word.startswith("recipe=") for word in overrides) else defaults), *overrides]


def versioned(config: Mapping[str, Any]) -> Config:
    """Returns the config as it is stored."""
    return {"format_version": FORMAT_VERSION, **config}


def upgraded(config: Config) -> Config:
    """Gives a stored config the defaults of the settings that were added since. Any other stays as it is."""
    if (version := config.pop("format_version", None)) is None:
        return config
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"The config has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade.")
    for key, default in plain(Source().compose([])).items():
        if isinstance(own := config.setdefault(key, default), dict) and key not in _OWN_KEYS:
            config[key] = default | own
    return migrated(config)


def to_yaml(config: Config) -> str:
    """Composes to the same values again: text that looks like an interpolation stays text."""

    def escape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [escape(item) for item in value]
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escape(config))


def from_yaml(text: str) -> Config:
    """Reads what `to_yaml` wrote. It resolves no interpolation, since the text may come from a shared store."""

    def unescape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unescape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [unescape(item) for item in value]
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value

    return cast(Config, unescape(yaml.safe_load(text)))


def _without_credentials(configs: list[Config]) -> list[Config]:
    """Moves the bus's credentials into the environment, since a config is logged, and stored by Prefect and MLflow."""
    found: set[tuple[str, str]] = set()

    def bare(url: str) -> str:
        url, credentials = split_credentials(url)
        found.add((url, credentials))
        return url

    def strip(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: strip(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [strip(item, key) for item in value]
        if isinstance(value, str) and key == "overrides":  # of a scheduled job
            return re.sub(r"""((redis|valkey)s?|unix)://[^\s'"}]+""", lambda url: bare(url[0]), value)
        return bare(value) if isinstance(value, str) and key == "bus" else value

    configs = [strip(config) for config in configs]
    if given := {credentials for _, credentials in found if credentials}:
        if len(given) > 1 or {url for url, _ in found} != {url for url, credentials in found if credentials}:
            raise InputError("The kv.bus settings have different credentials, and a command can have only one set.")
        os.environ[BUS_VARIABLE] = given.pop()
    return configs


def parse_override(text: str) -> Override:
    """A value that Hydra's grammar refuses, such as a path with brackets or accents, is taken as plain text."""
    key, equals, value = text.partition("=")
    parser = OverridesParser.create()
    if key.lstrip("+") == "prompt.json_schema" and value.lstrip("{ \n").startswith('"') and value.startswith("{"):
        text = f"{key}={quoted(value.replace('${', chr(92) + '${'))}"  # plain JSON, whose keys Hydra's grammar refuses
    if key == "tune.models" and not re.search(r"""[{'"]|^null$""", value):  # a path may have any character
        names = value.removeprefix("[").removesuffix("]").split(",")
        text = f"{key}=[{','.join(quoted(name.strip()) for name in names if name.strip())}]"
    try:
        return parser.parse_overrides([text])[0]
    except OverrideParseException:
        if not equals or (value.startswith(("[", "{", "'", '"')) and not (key == "data.template" and value[0] == "{")):
            raise InputError(f"Cannot read the override {text!r}. Write KEY=VALUE, and close any bracket.") from None
        return parser.parse_overrides([f"{key}={quoted(value)}"])[0]


def _jobs(overrides: Sequence[str], multirun: bool, source: Source) -> list[list[str]]:
    """Returns the overrides of each job.

    Hydra's sweeper gets only the swept ones. Of a key that is given twice it would keep the last value, in the first
    place, which loses half of a merged section and renumbers the jobs' folders.
    """
    parsed, count = list(map(parse_override, overrides)), 1
    sweeps = {each.get_key_element(): each for each in parsed if each.is_sweep_override()}
    for key, swept in sweeps.items():
        line = swept.input_line
        if not multirun:
            raise InputError(f"{line} has several values. Add --multirun, or write \"{key}='A, B'\".")
        if swept.is_interval_sweep():
            raise InputError(f"{line} needs a sweeper that draws from it, such as hydra/sweeper=optuna.")
        swept.config_loader = cast(Any, source)  # a glob asks it for the group's options
        count *= len(list(islice(swept.sweep_string_iterator(), MAX_JOBS + 1)))
        if not 0 < count <= MAX_JOBS:
            raise InputError(f"A multirun can have at most {MAX_JOBS} jobs." if count else f"{line} has no values.")
    jobs = (dict(zip(sweeps, job, strict=True)) for job in BasicSweeper.split_arguments([*sweeps.values()], None)[0])
    return [[job[x.get_key_element()] if x.is_sweep_override() else str(x.input_line) for x in parsed] for job in jobs]


def plain(config: DictConfig) -> Config:
    resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    assert isinstance(resolved, dict)
    return {"experiment" if key == _EXPERIMENT else str(key): value for key, value in resolved.items()}


def _with_stages(overrides: Sequence[str], source: Source) -> Config:
    """Composes a job, and each stage of its cascade: the job's overrides, and then the stage's."""
    if ignored := source.hydra_settings(overrides):
        raise InputError(f"hydra.{min(ignored)} would be ignored. Only `evaluate` takes it, and for all jobs alike.")
    config = upgraded(plain(source.compose(overrides)))
    for label, stage in ((config.get("cascade") or {}).get("stages") or {}).items():
        if isinstance(stage, dict) and not stage.get("sections"):  # a stored config has them
            (given,) = _jobs(list(map(str, stage.get("overrides") or ())), False, source)
            own = upgraded(plain(source.compose([*overrides, *given])))
            if shared := [
                key for key in own if key not in (*STAGE_SECTIONS, "cascade", "pipeline") and own[key] != config[key]
            ]:
                raise InputError(f"The cascade's stage {label} changes {shared[0]}, which all stages share.")
            stage["sections"] = {key: own[key] for key in STAGE_SECTIONS}
    return config


def _with_models(config: Config, source: Source) -> Config:
    """Makes each name in `tune.models` the fields that it stands for: those of a preset, or else `model.name`."""
    if not (models := (config.get("tune") or {}).get("models")):
        return config
    presets = source.presets("model")

    def section(model: Any) -> Any:
        if isinstance(model, dict):
            return model
        return plain(DictConfig(OmegaConf.load(presets[model]))) if str(model) in presets else {"name": model}

    config["tune"]["models"] = list(map(section, models if isinstance(models, list) else [models]))
    return config


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _explain(error: Exception) -> str:
    cause = first_line(error).rstrip(".")
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no config {error.missing_cfg_file}. Choose from {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '(.+?)'", cause):
        remedy = f"Write +{unknown[1]}=VALUE" if unknown[1].startswith("tags.") else "`--cfg job` lists the settings"
        return f"There is no setting {unknown[1]}. {remedy}."
    return f"The config cannot be composed: {cause}. Check the overrides and any files of your own."
