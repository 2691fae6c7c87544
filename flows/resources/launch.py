"""How worker processes are started from a config."""

from pathlib import Path
from typing import Any

from branchwise.engine.workers.config import ClusterConfig, Launch
from branchwise.flows.resources.worker_needs import WORKER, gpus, secrets


def launch(config: dict[str, Any], processes: int) -> Launch:
    """Gives each worker its part of this machine's cores, which so many `processes` share."""
    import torch

    threads, cluster = max(1, torch.get_num_threads() // processes), ClusterConfig(**config["cluster"])
    socket = config["verifier"]["socket"]
    return Launch(WORKER, config, threads, str(Path.cwd()), socket, secrets(), cluster, **gpus(config))
