"""The gateway's process. It imports no torch, and reads its orders from standard input."""

import asyncio
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from branchwise.engine.serving.config import Release
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.metrics import Metrics
from branchwise.engine.serving.server import serve
from branchwise.flows.termination import as_command

COMMAND = [sys.executable, "-P", "-m", "branchwise.flows.gateway"]


@contextmanager
def orders(**fields: Any) -> Iterator[IO[str]]:
    with tempfile.TemporaryFile("w+") as file:
        json.dump(fields, file)
        file.seek(0)
        yield file


async def _serve_one(release: Release, gateway: Gateway, _: Metrics) -> None:
    await gateway.switch(await gateway.prepare(release))
    print(f"Serving {release.model} at {release.serve.url}", flush=True)
    await asyncio.Event().wait()


def _main(release: dict[str, Any]) -> None:
    first = Release.of(release)
    asyncio.run(serve(first.serve, partial(_serve_one, first)))


if __name__ == "__main__":
    with as_command():
        _main(**json.load(sys.stdin))
