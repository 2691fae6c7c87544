"""A worker process: the generator or a verifier, whichever its parent asks it to load."""

from contextlib import suppress
from dataclasses import replace
from importlib import resources
from typing import Any

import yaml

from branchwise.engine.errors import InputError
from branchwise.engine.generators import identify
from branchwise.engine.ipc.heartbeat import Pulse
from branchwise.engine.ipc.rpc import Handlers, RpcChannel
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.serving.generator_worker import GeneratorWorker
from branchwise.engine.serving.profile import Profile
from branchwise.engine.verifiers.reward_model import RewardModel
from branchwise.engine.workers.batch_worker import BatchJob, BatchWorker
from branchwise.engine.workers.config import Pins
from branchwise.engine.workers.service import worker_main
from branchwise.engine.workers.verifier_worker import VerifierWorker
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.validation import validate
from branchwise.flows.config.verifier import VerifierSettings
from branchwise.flows.process.logs import log_to_stderr
from branchwise.flows.resources.inputs import plugin_digest
from branchwise.flows.resources.models import load_referenced
from branchwise.flows.resources.replicas import load_replica, read_job
from branchwise.flows.resources.stages import earlier_stages, stages_digest
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier, verifier_digest


def _handlers(channel: RpcChannel, pulse: Pulse) -> Handlers:
    async def load_generator(config: Any, pins: Pins, replica: int) -> None:
        _set_limits(pulse, config)
        with pulse.loading():
            settings = _settings(config)
            _require_pinned(pins, "plugins", plugin_digest(settings, "search"), "your own code")
            _require_pinned(pins, "model", identify(settings.model), settings.model.name)  # before a long load too
            generator = load_replica(settings, replica)
        _require_pinned(pins, "model", generator.identity, generator.name)

        def read(config: Any, pins: Pins, remote: Verifier | None) -> Profile:
            _set_limits(pulse, config)
            return _profile(generator, config, pins, remote)

        channel.handlers = GeneratorWorker(generator, channel, pulse, read).handlers

    async def load_batch_worker(config: Any, replica: int) -> dict[str, Any]:
        def read(generator: Generator, job: Any, remote: Verifier | None) -> BatchJob:
            with pulse.loading():
                return read_job(generator, job, remote)

        with pulse.loading():
            batch_worker = BatchWorker(load_replica(Settings.parse(config), replica), channel, read)
        channel.handlers = batch_worker.handlers
        return batch_worker.facts

    async def load_verifier(config: Any, pins: Pins) -> dict[str, Any]:
        if pins:
            _set_limits(pulse, config)
        with pulse.loading():
            options = validate(VerifierSettings, config["verifier"] | {"fair": True}, "verifier")
            verifier = load_referenced(stored := VerifierRef.at(str(options.uri)), options)
            _require_pinned(pins, "reward_model", stored.digest, stored.source)
            assert isinstance(verifier, RewardModel)
            channel.handlers = (scorer := VerifierWorker(verifier)).handlers
            return await scorer.warm_up()

    return {"load_generator": load_generator, "load_batch_worker": load_batch_worker, "load_verifier": load_verifier}


def _set_limits(pulse: Pulse, config: Any) -> None:
    """Sets how long a gateway's worker may be busy before it counts as hung. The newest release decides."""
    pulse.hang_seconds, pulse.load_seconds = config["serve"]["hang_seconds"], config["deploy"]["start_seconds"]


def _settings(config: Any) -> Settings:
    return Settings.parse(config).for_serving()


def _require_pinned(pins: Pins, key: str, found: str | None, name: str) -> None:
    if pins.get(key, found) != found:
        raise InputError(
            f"The files of {name} have changed since this release was made, so it cannot be served from them. "
            "Put them back, or deploy a new release."
        )


def _profile(generator: Generator, config: Any, pins: Pins, remote: Verifier | None) -> Profile:
    """Builds the searches that a request may name: the configured one, and the built-in ones that suit the verifier."""
    settings, verifier = _settings(config), remote
    if remote is None:
        stored = locate_verifier(settings)
        verifier = open_verifier(settings, stored)
        _require_pinned(pins, "verifier", verifier_digest(settings, stored), settings.verifier.uri or "the verifier")
    strategies, searches = {settings.search_name: settings.strategy(verifier)}, {settings.search_name: settings.search}
    for file in sorted((resources.files("branchwise.conf") / "search").iterdir(), key=str):
        other = replace(settings, search=yaml.safe_load(file.read_text(encoding="utf-8")))
        if other.search_name not in strategies:
            with suppress(InputError):
                strategies[other.search_name], searches[other.search_name] = other.strategy(verifier), other.search
    options = {name: {key: x for key, x in search.items() if key != "_target_"} for name, search in searches.items()}
    stages = earlier_stages(settings, generator)
    _require_pinned(pins, "stages", stages_digest(settings), "a stage of the cascade")
    last = next(reversed(settings.cascade.stages), None)
    return Profile(settings.prompt, strategies, options, settings.serve.max_budget, stages, last)


if __name__ == "__main__":
    log_to_stderr()
    worker_main(_handlers)
