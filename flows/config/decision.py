"""Fills in a config's task, prompt and budget, from its verifiers' cards and its problems."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.search.decision import Input, Shown, Training, decide_prompt, decide_task
from branchwise.engine.search.prompt import Prompt
from branchwise.flows.config.reference import trainings
from branchwise.flows.config.schema import read_schema
from branchwise.flows.config.task import Problems
from branchwise.flows.config.validation import validate

AUTO = "auto"  # the value of a prompt's field that is still to be decided

WITH_NO_TASK = "plan", "rollback", "schedule"  # commands. Each scheduled job decides for itself
_ON_PROBLEMS = "evaluate", "tune", "pipeline", "train-prm", "bench"  # with no file, these use the built-in ones


@dataclass(frozen=True)
class _Labels(Input):
    """Reads the problems only if `task=label` needs them."""

    data: DataConfig

    def labels(self) -> Sequence[str]:
        return self.data.labels()


@dataclass(frozen=True)
class _Programs(Input):
    def task(self) -> Shown:
        return Shown("code", "the verifier runs tests")


def decided(config: Mapping[str, Any], command: str) -> dict[str, Any]:
    """A config that has been decided stays as it is. The stages of a cascade share the task, and each has a prompt."""
    stages = (config.get("cascade") or {}).get("stages") or {}
    parts = [stage["sections"] for stage in stages.values() if stage.get("sections")] or [config]
    task = config.get("task") or {}
    if task.get("_target_") and task.get("labels", True) and not any(map(_is_open, parts)) and config.get("decided"):
        return {**config, **_with_budget(config)}
    shown = _input(config, command)
    trained = [[] if command in WITH_NO_TASK else trainings({**config, **part}, command) for part in parts]
    every = [each for own in trained for each in own]
    found = decide_task(task, every, shown, parts[-1]["prompt"].get("json_schema") is not None)
    # A stage with no card follows the others', so that it is served as it was evaluated, with the problems or without.
    precedents = [replace(each, binding=False) for each in every]
    decisions = (
        _decided(part, own or precedents, found.section, shown) for part, own in zip(parts, trained, strict=True)
    )
    done, reasons = zip(*decisions, strict=True)
    config = {**config, **done[-1], "task": found.section, "decided": f"{found.reason} {reasons[-1]}"}
    if any(stage.get("sections") for stage in stages.values()):
        filled = {name: stage | {"sections": own} for (name, stage), own in zip(stages.items(), done, strict=True)}
        config["cascade"] = config["cascade"] | {"stages": filled}
    return config


def unescape(separator: str) -> str:
    """A shell hands over `\\n` as two characters."""
    return re.sub(r"\\n(?![a-z])", "\n", separator)


def _is_open(part: Mapping[str, Any]) -> bool:
    return AUTO in part["prompt"].values()


def _decided(
    part: Mapping[str, Any], trained: Sequence[Training], task: Mapping[str, Any], shown: Input
) -> tuple[dict[str, Any], str]:
    own = {key: value for key, value in part["prompt"].items() if value != AUTO}
    readers: dict[str, Callable[[str], Any]] = {"step_separator": unescape, "json_schema": read_schema}
    own |= {key: read(own[key]) for key, read in readers.items() if isinstance(own.get(key), str)}
    prompt, reason = decide_prompt(own, task, trained, shown)
    return _with_budget({**part, "prompt": prompt}), reason


def _with_budget(part: Mapping[str, Any]) -> dict[str, Any]:
    budget = validate(Prompt, part["prompt"], "prompt").budget if part.get("budget", 1) is None else part.get("budget")
    return {**part, "budget": budget}


def _input(config: Mapping[str, Any], command: str) -> Input:
    data = validate(DataConfig, config["data"], "data")
    labelled = command == "train-prm" and config["labels"]["path"]
    if command in WITH_NO_TASK:
        return _Labels(data)
    if data.path or data.hub.id or (command in _ON_PROBLEMS and not labelled):
        return Problems(data, bool(config["grader"].get("_target_")))
    return _Programs() if "tests" in (config["verifier"].get("kind"), *config["verifier"].get("times", ())) else Input()
