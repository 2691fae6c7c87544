"""How worker processes are started from a config."""

import os
from pathlib import Path
from typing import Any

from branchwise.engine.credentials import BUS_VARIABLE, MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE
from branchwise.engine.workers.config import ClusterConfig, Launch

WORKER = "branchwise.flows.worker"

# Variables that a worker needs on whatever machine it runs.
_KEYS = BUS_VARIABLE, MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE, "HF_TOKEN"
_PASSED_ON = (*_KEYS, "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "TRANSFORMERS_VERBOSITY")


def launch(config: dict[str, Any], processes: int) -> Launch:
    """Gives each worker its part of this machine's cores, which so many `processes` share."""
    import torch  # which `host-verifiers` does without

    threads, cluster = max(1, torch.get_num_threads() // processes), ClusterConfig(**config["cluster"])
    return Launch(WORKER, config, threads, str(Path.cwd()), config["verifier"]["socket"], secrets(), cluster)


def secrets() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
