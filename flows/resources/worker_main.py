"""A worker process: the generator or a verifier, whichever its parent asks it to load."""

from contextlib import suppress
from dataclasses import replace
from importlib import resources
from typing import Any

import yaml

from branchwise.engine.errors import InputError
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.serving.generator_worker import Profile, Searcher
from branchwise.engine.verifiers.reward_model import RewardModel
from branchwise.engine.workers.batch_worker import Contractor
from branchwise.engine.workers.rpc import Handlers, Link
from branchwise.engine.workers.service import attend
from branchwise.engine.workers.verifier_worker import Scorer
from branchwise.flows.config.settings import Settings, VerifierSettings
from branchwise.flows.config.validation import validate
from branchwise.flows.process.logs import log_to_stderr
from branchwise.flows.resources.models import Stored, load_replica, locate_verifier, open_stored, open_verifier
from branchwise.flows.resources.replicas import read_job


def _handlers(link: Link) -> Handlers:
    async def load_generator(config: Any, replica: int) -> None:
        link.handlers = Searcher(load_replica(Settings.parse(config), replica), link, _profile).handlers

    async def load_contractor(config: Any, replica: int) -> dict[str, Any]:
        contractor = Contractor(load_replica(Settings.parse(config), replica), link, read_job)
        link.handlers = contractor.handlers
        return contractor.facts

    async def load_verifier(config: Any) -> dict[str, Any]:
        options = validate(VerifierSettings, config["verifier"], "verifier")
        verifier = open_stored(Stored.at(str(options.uri)), options)
        assert isinstance(verifier, RewardModel)
        link.handlers = (scorer := Scorer(verifier)).handlers
        return await scorer.warm_up()

    return {"load_generator": load_generator, "load_contractor": load_contractor, "load_verifier": load_verifier}


def _profile(config: Any, remote: Verifier | None) -> Profile:
    """The configured search, and each built-in one that suits the verifier. A request can only name one of these."""
    settings = Settings.parse(config)
    verifier = remote or open_verifier(settings, locate_verifier(settings))
    strategies, searches = {settings.search_name: settings.strategy(verifier)}, {settings.search_name: settings.search}
    for file in sorted((resources.files("branchwise.conf") / "search").iterdir(), key=str):
        other = replace(settings, search=yaml.safe_load(file.read_text(encoding="utf-8")))
        if other.search_name not in strategies:
            with suppress(InputError):
                strategies[other.search_name], searches[other.search_name] = other.strategy(verifier), other.search
    options = {name: {key: x for key, x in search.items() if key != "_target_"} for name, search in searches.items()}
    return Profile(settings.prompt, strategies, options)


if __name__ == "__main__":
    log_to_stderr()
    attend(_handlers)
