"""`features`: how long a user waits for each command, API and route, beside another checkout of Branchwise."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from huggingface_hub.constants import HF_HOME

from branchwise.engine.benchmark.config import OURS, BenchConfig, Measurement
from branchwise.engine.benchmark.workloads.feature_cases import (
    COMMANDS,
    LARGE,
    SMALL,
    Size,
    route_bodies,
    serve_command,
    write_inputs,
)
from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.credentials import KEY_VARIABLE
from branchwise.engine.errors import InputError

# A command's first run has nothing on disk but the downloaded model and the compiled kernels.
_RUNS = {"small, cold": SMALL, "small": SMALL, "large": LARGE}
_ROUTES = "routes"
# A small process starts each command, since Linux counts a parent's memory in its child's peak.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
if not subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL):
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class _Cost(NamedTuple):
    seconds: float
    peak_mib: float = 0.0  # of the largest process


def measure_features(model: str, config: BenchConfig, progress: Progress = no_progress) -> list[Measurement]:
    """Runs each feature once in each of `_RUNS`, in processes of its own. The checkouts take turns."""
    names = config.features or (*COMMANDS, _ROUTES)
    if unknown := [name for name in names if name not in (*COMMANDS, _ROUTES)]:
        raise InputError(f"bench.features has {unknown[0]}. Choose from {', '.join(COMMANDS)} and {_ROUTES}.")
    sources: list[Path | None] = [None]
    if config.baseline:
        sources.append(source := Path(config.baseline).expanduser().resolve() / "src")
        if not (source / "branchwise").is_dir():
            raise InputError(f"bench.baseline must be a checkout of Branchwise, and {config.baseline} is none.")
    rows = []
    with tempfile.TemporaryDirectory(prefix="branchwise-") as scratch:
        users = [_User(Path(scratch, str(number)), source, model) for number, source in enumerate(sources)]
        for done, name in enumerate(names):
            progress(done, len(names))
            ours, *others = (dict(user.serve() if name == _ROUTES else user.run(name)) for user in users)
            for case, cost in ours.items():
                figures = cost._asdict()
                for theirs in (other[case] for other in others):
                    figures |= {f"baseline_{figure}": value for figure, value in theirs._asdict().items()}
                    figures["speedup"] = theirs.seconds / cost.seconds
                rows.append(Measurement(OURS, 0, 0, {name: value for name, value in figures.items() if value}, case))
    return rows


class _User:
    """Runs one checkout's commands in a folder that keeps their outputs, for the commands that read them."""

    def __init__(self, folder: Path, source: Path | None, model: str) -> None:
        self._folder, self._model, self._ran = folder, model, set[str]()
        ignored = ("PREFECT_", "MLFLOW_", KEY_VARIABLE)  # the servers of the flow that measures
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
        self._environment |= {"HF_HOME": HF_HOME} | ({"PYTHONPATH": str(source)} if source else {})
        write_inputs(folder)

    def run(self, name: str) -> list[tuple[str, _Cost]]:
        command = COMMANDS[name]
        if command.after and command.after not in self._ran:
            self.run(command.after)
        self._ran.add(name)
        return [
            (f"{name}, {run}", self._measure(name, command.arguments(self._model, size, number)))
            for number, (run, size) in enumerate(_RUNS.items())
        ]

    def serve(self) -> list[tuple[str, _Cost]]:
        if "train-prm head" not in self._ran:
            self.run("train-prm head")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        arguments, start = serve_command(self._model, port), time.perf_counter()
        gateway = self._start(_ROUTES, arguments)
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as http:
                while not _is_ready(http):
                    if gateway.poll() is not None:
                        raise self._failure(arguments)
                    time.sleep(0.05)
                costs = [("serve, until ready", _Cost(time.perf_counter() - start))]
                for number, (run, size) in enumerate(_RUNS.items()):
                    costs += ((f"{route}, {run}", cost) for route, cost in _requests(http, size, number))
                return costs
        finally:
            gateway.terminate()
            gateway.communicate()

    def _measure(self, name: str, arguments: list[str]) -> _Cost:
        process = self._start(name, ["-c", _MEASURE, sys.executable, "-P", *arguments])
        if not (printed := process.communicate()[0]):
            raise self._failure(arguments)
        return _Cost(*map(float, printed.split()))

    def _start(self, name: str, arguments: list[str]) -> subprocess.Popen[bytes]:
        state = {"BRANCHWISE_HOME": "home", "XDG_CACHE_HOME": "cache", "PREFECT_HOME": "prefect"}
        own = self._environment | {variable: str(self._folder / name / each) for variable, each in state.items()}
        (self._folder / name).mkdir(exist_ok=True)
        with (self._folder / "log").open("wb") as log:
            command = [sys.executable, "-P", *arguments]
            return subprocess.Popen(command, cwd=self._folder, env=own, stdout=subprocess.PIPE, stderr=log)

    def _failure(self, arguments: list[str]) -> InputError:
        log = (self._folder / "log").read_text(errors="replace")
        return InputError(f"This failed: {shlex.join(arguments)}\n{log[-2000:]}")


def _is_ready(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/ready").is_success
    return False


def _requests(http: httpx.Client, size: Size, number: int) -> Iterator[tuple[str, _Cost]]:
    for route, body in route_bodies(size, number).items():
        start = time.perf_counter()
        reply = http.request("POST" if body else "GET", route, json=body)
        if reply.is_error:
            raise InputError(f"{route} answered {reply.status_code}: {reply.text:.300}")
        yield route, _Cost(time.perf_counter() - start)
