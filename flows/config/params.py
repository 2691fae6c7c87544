"""Chooses the settings that a run uses, to log as its MLflow parameters. Its `config.yaml` has them all."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from branchwise.flows.config.settings import Settings

HEAD_SETTINGS = "problems", "soft", "layers"  # of the `train` section

_PARALLELISM = "tensor_parallel", "pipeline_parallel", "replicas", "cluster"
_GENERATING = "seed", "concurrency", *_PARALLELISM, "model", "kv", "prompt", "sampling"
_SOLVING = *_GENERATING, "data", "task", "decided", "grader", "verifier"
_SEARCHING = *_SOLVING, "search", "budget", "vote", "aggregation", "cascade"
_TRAINING = "labels", "train", "gate", "registry"
_SECTIONS = {
    "evaluate": (*_SEARCHING, "url"),
    "sweep": (*_SEARCHING, "url", "reuse", "choose"),
    "train-prm": (*_SOLVING, *_TRAINING, "aggregation"),
    "quantize": ("verifier", "gate", "registry", "aggregation"),
    "deploy": (*_SEARCHING, "serve", "deploy"),
    "pipeline": (*_SEARCHING, *_TRAINING, "pipeline"),
    "tune": (*_SEARCHING, "choose", "tune"),
    "bench": (*_SEARCHING, "workload", "bench"),
}
_OF_A_SERVER = "max_requests", "retry_seconds"
_OF_A_SEPARATE_MODEL = "dtype", "devices", "kv", "cuda_graphs"


def used_settings(command: str, settings: Settings) -> dict[str, Any]:
    config, kind = asdict(settings), settings.verifier.kind
    used = {key: config[key] for key in _SECTIONS[command]}

    def drop(section: str, *keys: str) -> None:
        for key in keys:
            used.get(section, {}).pop(key, None)

    if settings.search_name == "greedy" and command in ("evaluate", "sweep"):
        del used["sampling"], used["vote"]
    if settings.model.url:
        used.pop("kv", None)
    else:
        drop("model", *_OF_A_SERVER)
    if not settings.pooled:
        used.pop("cluster", None)
    if not settings.cascade.stages:
        used.pop("cascade", None)
    if kind in ("none", "head", "tests") or (kind == "confidence" and not settings.verifier.uri):
        drop("verifier", *_OF_A_SEPARATE_MODEL)
    if kind == "head" and command == "train-prm":
        drop("train", *(set(config["train"]) - set(HEAD_SETTINGS)))
    drop("tune", "undecided")
    if not settings.data.hub.id:
        drop("data", "hub")
    return _that_are_set(used)


def _that_are_set(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _that_are_set(x) if isinstance(x, dict) else x for key, x in config.items() if x not in (None, ())}
