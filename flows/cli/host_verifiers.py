"""`host-verifiers`: a verifier's workers, started apart from their gateway."""

import os
from pathlib import Path

from branchwise.engine.serving.config import Launch
from branchwise.engine.workers.spawn_server import host

WORKER = "branchwise.flows.resources.worker_main"


def main(path: Path) -> None:
    launch = Launch(WORKER, {}, max(1, len(os.sched_getaffinity(0)) // 2), str(Path.cwd()))
    host(path, launch, lambda: print(f"Hosting verifiers at {path}", flush=True))
