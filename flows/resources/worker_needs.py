"""What a worker needs wherever it starts: its module, its GPUs and its keys."""

import os
from typing import Any

from branchwise.engine.credentials import BUS_VARIABLE, MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE

WORKER = "branchwise.flows.resources.worker_main"

# Variables that a worker needs on whatever machine it runs.
_KEYS = BUS_VARIABLE, MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE, "HF_TOKEN"
_PASSED_ON = (*_KEYS, "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "TRANSFORMERS_VERBOSITY")


def gpus(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `Launch` that say how many GPUs each kind of worker takes."""
    model = config.get("model")  # which a verifier's own workers are not sent
    on_gpus = model and model["devices"] != "cpu" and not model.get("url")
    return {
        "generator_gpus": config["tensor_parallel"] * config.get("pipeline_parallel", 1) if on_gpus else 0,
        "verifier_gpus": int(config["verifier"]["devices"] != "cpu"),
    }


def secrets() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
