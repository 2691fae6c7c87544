"""Places workers on the Ray cluster that this process has joined."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.workers.config import ClusterConfig, Launch
from branchwise.engine.workers.ray.actor import CHUNK, WorkerActor
from branchwise.engine.workers.ray.internals import free_resources_by_node

_STOP_SECONDS = 10  # for a node that has stopped answering
_SETTLE_SECONDS = 1  # Ray's count of what is free lags behind workers that have just stopped

_Actor: Any = ray.remote(WorkerActor)


async def room(cluster: ClusterConfig, gpus: int) -> int:
    needs = _needs(cluster, gpus)
    await asyncio.sleep(_SETTLE_SECONDS)
    return sum(_fit(needs, free) for free in free_resources_by_node())


@asynccontextmanager
async def started(launch: Launch, gpus: int) -> AsyncIterator[tuple[Any, int, str]]:
    """Yields the actor, its worker's pid and its node."""
    cluster = launch.cluster
    needs = _needs(cluster, gpus)
    # On a Ray of our own, workers share the cores as local ones do, so that a release can start beside another.
    cores = needs["CPU"] if cluster.address else 0
    actor = _Actor.options(num_cpus=cores, num_gpus=needs.get("GPU", 0), scheduling_strategy="SPREAD").remote()
    try:
        node = await _identify(actor, cluster, needs)
        yield actor, await actor.start.remote(json.dumps(asdict(launch)).encode()), node
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        remedy = "Check that its nodes are up, and have Branchwise in the Python that runs Ray"
        raise WorkerError(f"Ray cannot start a worker: {cause}. {remedy}.") from None
    finally:
        ray.kill(actor)


async def carry(actor: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Forwards bytes until either side closes, then stops the process. One call at a time each way keeps the order."""

    async def outward() -> None:
        with suppress(RayError, OSError):
            while data := await reader.read(CHUNK):
                await actor.write.remote(data)

    async def inward() -> None:
        with suppress(RayError):
            while data := await actor.read.remote():
                writer.write(data)

    ways = [asyncio.create_task(outward()), asyncio.create_task(inward())]
    try:
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
    finally:
        writer.close()
        for way in ways:
            way.cancel()
    with suppress(RayError, TimeoutError):
        await asyncio.wait_for(actor.stop.remote(), _STOP_SECONDS)


async def _identify(actor: Any, cluster: ClusterConfig, needs: Mapping[str, int]) -> str:
    try:
        node, theirs = await asyncio.wait_for(actor.identify.remote(), cluster.wait_seconds)
    except TimeoutError:
        raise WorkerError(
            f"Ray has had no room for a worker with {_spelled(needs)} in {cluster.wait_seconds:g} seconds. "
            "Lower replicas or verifier.workers, add a node, or raise cluster.wait_seconds."
        ) from None
    if theirs != (ours := version("branchwise")):
        raise InputError(f"The node {node} has Branchwise {theirs}, and this machine {ours}. Install the same on both.")
    return str(node)


def _needs(cluster: ClusterConfig, gpus: int) -> dict[str, int]:
    """Returns a worker's resource needs. Raises if no node can meet them, since Ray would wait forever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = {"CPU": cluster.threads or 1}
    if gpus and any(node.get("GPU") for node in nodes):
        needs["GPU"] = gpus
    if not any(_fit(needs, node) for node in nodes):
        remedy = "Lower cluster.threads" + ", tensor_parallel or pipeline_parallel" * (needs.get("GPU", 0) > 1)
        raise InputError(f"A worker needs {_spelled(needs)} on one node, and no node has that. {remedy}, or add one.")
    return needs


def _fit(needs: Mapping[str, int], resources: Mapping[str, float]) -> int:
    return min(int(resources.get(name, 0) // count) for name, count in needs.items())


def _spelled(needs: Mapping[str, int]) -> str:
    return " and ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in needs.items())
