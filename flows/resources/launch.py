"""How worker processes are started from a config."""

import os
from pathlib import Path
from typing import Any

from branchwise.engine.credentials import BUS_VARIABLE, MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE
from branchwise.engine.workers.config import ClusterConfig, Launch

WORKER = "branchwise.flows.resources.worker_main"

# Variables that a worker needs on whatever machine it runs.
_KEYS = BUS_VARIABLE, MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE, "HF_TOKEN"
_PASSED_ON = (*_KEYS, "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "TRANSFORMERS_VERBOSITY")


def launch(config: dict[str, Any], processes: int) -> Launch:
    """Gives each worker its part of this machine's cores, which so many `processes` share."""
    import torch  # which `host-verifiers` does without

    threads, cluster = max(1, torch.get_num_threads() // processes), ClusterConfig(**config["cluster"])
    socket = config["verifier"]["socket"]
    return Launch(WORKER, config, threads, str(Path.cwd()), socket, secrets(), cluster, **gpus(config))


def gpus(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `Launch` that say how many GPUs each kind of worker takes."""
    model, ranks = config["model"], config["tensor_parallel"]
    return {
        "generator_gpus": 0 if model["devices"] == "cpu" or model.get("url") else ranks,
        "verifier_gpus": int(config["verifier"]["devices"] != "cpu"),
    }


def secrets() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
