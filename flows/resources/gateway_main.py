"""The gateway's process. It imports no torch, and reads its arguments from standard input."""

import asyncio
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from pydantic import validate_call

from branchwise.engine.errors import first_line
from branchwise.engine.files import source_digest, write_document
from branchwise.engine.serving.admin import AdminServer
from branchwise.engine.serving.config import Release, ServeConfig
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.metrics import Metrics
from branchwise.engine.serving.server import serve
from branchwise.flows.process.signals import as_command
from branchwise.flows.resources.history import save_releases

log = logging.getLogger("branchwise.flows.resources.gateway_main")

COMMAND = [sys.executable, "-P", "-m", "branchwise.flows.resources.gateway_main"]
FORMAT_VERSION = 1
# In a deployment's folder: how to reach its control, and a lock that it holds for as long as it lives.
CONTROL, LOCK = "control.json", "running.lock"


@contextmanager
def arguments(**fields: Any) -> Iterator[IO[str]]:
    """Yields the arguments of `_main` as a file: a `config`, and a `release` to serve or a deployment's `folder`."""
    with tempfile.TemporaryFile("w+") as file:
        json.dump(fields, file)
        file.seek(0)
        yield file


async def _serve_one(release: Release, gateway: Gateway, _: Metrics) -> None:
    await gateway.switch(await gateway.prepare(release))
    print(f"Serving {release.model} at {release.serve.url}", flush=True)
    await asyncio.Event().wait()


async def _run_deployment(config: ServeConfig, folder: Path, gateway: Gateway, metrics: Metrics) -> None:
    control = AdminServer(gateway, config, partial(save_releases, folder))
    async with control.listening() as address:
        write_document(folder / CONTROL, FORMAT_VERSION, address | {"version": source_digest()})
        for step in itertools.count():
            with suppress(TimeoutError):
                await asyncio.wait_for(control.finished.wait(), _note(control).get("seconds", 1))
            if key := _note(control).get("run_key"):
                await asyncio.to_thread(_log_summary, key, await metrics.summary(), step)
            if control.finished.is_set():
                return


def _note(control: AdminServer) -> dict[str, Any]:
    return control.history[-1].note if control.history else {}


def _log_summary(key: str, figures: dict[str, float], step: int) -> None:
    from branchwise.flows.tracking.tracker import Tracker  # `serve` runs without MLflow

    try:
        Tracker(key).log_metrics(figures, step, "serving/")
    except Exception as error:  # serving goes on whatever becomes of the store
        log.warning("A summary is not in MLflow: %s", first_line(error))


@validate_call
def _main(config: ServeConfig, release: Release | None = None, folder: Path = Path()) -> None:
    if release:
        asyncio.run(serve(config, partial(_serve_one, release)))
        return
    with FileLock(folder / LOCK, timeout=5):
        asyncio.run(serve(config, partial(_run_deployment, config, folder)))


if __name__ == "__main__":
    with as_command():
        _main(**json.load(sys.stdin))
