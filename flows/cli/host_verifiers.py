"""`host-verifiers`: a verifier's workers, started apart from their gateway."""

import os
from pathlib import Path

from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.spawn_server import host
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.resources.worker_needs import WORKER


def main(invocation: Invocation) -> None:
    path = invocation.arguments.socket
    launch = Launch(WORKER, {}, max(1, len(os.sched_getaffinity(0)) // 2), str(Path.cwd()))
    host(path, launch, lambda: print(f"Hosting verifiers at {path}", flush=True))
