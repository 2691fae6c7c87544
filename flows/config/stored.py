"""Migrates the configs that earlier releases stored: with a run, a schedule or a release."""

from typing import Any

MATH = {"_target_": "branchwise.engine.Math"}


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """Changes the config in place, the stages of its cascade too, so that it means today what it meant then."""
    if "cue" not in config["prompt"]:  # format 1, in which no task meant math, and no built-in problem was hard
        if not (config.get("task") or {}).get("_target_"):
            config["task"] = dict(MATH)
        if (data := config.get("data")) and not (data["path"] or data["hub"]["id"]):
            data["hard_share"] = 0.0
    for part in (config, *(stage.get("sections") for stage in config.get("cascade", {}).get("stages", {}).values())):
        if part:  # a stage may be still to be composed
            part["prompt"].setdefault("cue", False)
            part["model"].pop("fill_rows", None)
    return config
