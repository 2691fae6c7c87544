"""Prometheus metrics: the gateway's own, and those that it asks its workers for at each scrape."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.messages import SearchReport
from branchwise.engine.workers.supervisor import Worker

_PATIENCE = 5  # seconds for a worker to finish its pass and answer
_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_GAUGES = {
    "worker_up": "1 if the worker is ready.",
    "pool_pages": "The size of the KV pool.",
    "used_pages": "KV pages that searches hold.",
    "unshared_pages": "KV pages that they would hold with no sharing.",
}
_COUNTERS = {
    "worker_restarts": "Times that the worker was started again.",
    "evictions": "Branches evicted for want of pages.",
    "restored_tokens": "Tokens whose KV came from the host tier or the bus.",
    "passes": "Forward passes.",
    "rows": "Tokens in forward passes. Divided by the passes, the batch size.",
    "sampled_tokens": "Tokens sampled, also for clients that left.",
    "model_seconds": "Time in the model.",
    "all_reduce_seconds": "Time in all-reduce, with tensor parallelism.",
}
_TOKENS = ("prompt", "cached", "generated", "recomputed", "scored")


class Metrics(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._registry = gateway, CollectorRegistry()
        own = self._registry
        self._requests = Counter("branchwise_requests", "499: the client left.", ["route", "status"], registry=own)
        self._latency = Histogram(
            "branchwise_request_seconds", "Of answered requests.", ["route"], registry=own, buckets=_BUCKETS
        )
        self._tokens = Counter("branchwise_tokens", "Of answered searches.", ["kind"], registry=own)
        self._deadlines = Counter("branchwise_deadlines", "Searches that their deadline cut short.", registry=own)
        self._workers: dict[str, dict[str, float]] = {}
        own.register(self)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._latency.labels(route).observe(seconds)

    def count_search(self, search: SearchReport) -> None:
        self._deadlines.inc(search.deadline_reached)
        for kind in _TOKENS:
            self._tokens.labels(kind).inc(getattr(search.usage, f"{kind}_tokens") or 0)

    async def exposition(self) -> bytes:
        await self._ask_workers()
        return generate_latest(self._registry)

    async def summary(self) -> dict[str, float]:
        """Returns every metric but the buckets, keyed by name and labels, as in `used_pages.generator`."""
        await self._ask_workers()
        figures: dict[str, float] = defaultdict(float)
        for sample in (sample for family in self._registry.collect() for sample in family.samples):
            if not sample.name.endswith(("_bucket", "_created")):
                labels = [value for name, value in sample.labels.items() if name != "route"]
                figures[".".join([sample.name.removeprefix("branchwise_"), *labels])] += sample.value
        return dict(figures)

    def collect(self) -> Iterator[Metric]:
        running = self._gateway.current
        yield GaugeMetricFamily("branchwise_running_requests", "Being searched.", running.running if running else 0)
        yield GaugeMetricFamily("branchwise_queued_requests", "Waiting for a place.", running.waiting if running else 0)
        for name, meaning in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            family = kind(f"branchwise_{name}", meaning, labels=["worker"])
            for worker, figures in self._workers.items():
                if name in figures:
                    family.add_metric([worker], figures[name])
            yield family

    async def _ask_workers(self) -> None:
        workers = self._gateway.current.workers if self._gateway.current else []
        figures = await asyncio.gather(*map(_figures, workers))
        self._workers = {worker.name: own for worker, own in zip(workers, figures, strict=True)}


async def _figures(worker: Worker) -> dict[str, float]:
    figures = {"worker_up": float(worker.up), "worker_restarts": worker.restarts}
    with suppress(WorkerError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            figures |= await worker.channel.call("stats")
    return figures
