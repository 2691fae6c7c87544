"""Fills in what a composed config leaves open: the task and the prompt, and defaults that depend on the model."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from branchwise.engine.models.checkpoint import read_generation_config
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.flows.config.cascade import CascadeSettings
from branchwise.flows.config.decision import decided, unescape
from branchwise.flows.config.tune import for_tuning
from branchwise.flows.config.validation import validate
from branchwise.flows.config.verifier import with_options


def completed(given: Mapping[str, Any], command: str) -> dict[str, Any]:
    """With a cascade, the sections that each stage has of its own are those of the last."""
    validate(CascadeSettings, given.get("cascade") or {}, "cascade")
    config = decided(for_tuning(given) if command == "tune" else given, command)
    if stages := (config.get("cascade") or {}).get("stages"):
        config |= list(stages.values())[-1].get("sections") or {}
    for section, key in (("model", "name"), ("train", "backbone")):
        if isinstance(own := config.get(section), Mapping) and isinstance(path := own.get(key), str):
            config[section] = {**own, key: os.path.expanduser(path)}  # noqa: PTH111 (keeps "./")
    model = validate(ModelConfig, config["model"], "model")
    if config.get("concurrency", 1) is None:
        config["concurrency"] = 256 if model.wants_gpu() else 64
    if isinstance(sampling := config.get("sampling"), Mapping) and "model" in sampling.values():
        recommended = _recommended_sampling(model)
        config["sampling"] = {key: recommended.get(key) if x == "model" else x for key, x in sampling.items()}
    if isinstance(verifier := config.get("verifier"), Mapping):
        config["verifier"] = with_options(verifier) | {"step_separator": _separator(verifier, config["prompt"])}
    return config


def _recommended_sampling(model: ModelConfig) -> dict[str, Any]:
    published = {} if model.api == "chat" else read_generation_config(model.name)
    given = {key: value for key, value in published.items() if value is not None}
    return asdict(Sampling()) | given | ({"top_k": None} if given.get("top_k", 1) <= 0 else {})


def _separator(verifier: Mapping[str, Any], prompt: Mapping[str, Any]) -> Any:
    given, usual = verifier.get("step_separator"), str(prompt.get("step_separator"))
    if not given and verifier.get("format") == "skywork" and "\n\n" in usual:  # it reads blank lines
        return usual
    return unescape(given) if isinstance(given, str) else given
