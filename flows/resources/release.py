"""From settings to a release: one version of what a gateway serves."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.engine.files import short_digest
from branchwise.engine.generators import identify
from branchwise.engine.marks import decisive, loaded
from branchwise.engine.serving.config import Release
from branchwise.engine.workers.config import Pins
from branchwise.flows.config.checks import advice, check_servable
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import SearchSettings, Settings
from branchwise.flows.process.home import home
from branchwise.flows.resources.inputs import plugin_digest
from branchwise.flows.resources.launch import launch
from branchwise.flows.resources.stages import check_stages, pin_stages, stages_digest
from branchwise.flows.resources.verifiers import verifier_digest

log = logging.getLogger(__name__)


def make_release(settings: Settings, stored: VerifierRef | None) -> Release:
    """The release names the verifier's folder, so a restarted worker gets the same version without the registry."""
    check_servable(settings)
    for warning in advice(settings):
        log.warning("%s", warning)
    check_stages(settings)
    settings = pin_stages(settings)
    if settings.serve.record:
        folder = Path(settings.serve.record_path or home() / "traffic" / str(settings.serve.port)).expanduser()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Set serve.record_path.") from None
        settings = replace(settings, serve=replace(settings.serve, record_path=str(folder.absolute())))
    pins: Pins = {"model": identify(settings.model), "verifier": verifier_digest(settings, stored)}
    pins |= {"plugins": plugin_digest(settings, "search"), "reward_model": stored.digest if stored else None}
    pins |= {"stages": stages_digest(settings)}
    replicas, workers, source = settings.replicas or 1, 0, settings.verifier.uri
    if stored:
        workers = (stored.separate and not settings.verifier.times) * (
            1 if settings.verifier.workers is None else settings.verifier.workers
        )
        source = stored.location
    served = settings.with_verifier(uri=source, workers=0)
    generator = _digest(pins["model"], pins["plugins"], loaded(settings))
    verifier = stored.uri if stored else settings.verifier._target_ or settings.verifier.kind
    return Release(
        digest=_digest(generator, verifier, pins, decisive(served, SearchSettings), decisive(served.serve)),
        model=settings.model.name,
        task=settings.task.get("_target_"),
        generator=generator,
        verifier=verifier,
        replicas=replicas,
        scorers=workers,
        budget=settings.budget,
        concurrency=settings.concurrency,
        serve=settings.serve,
        launch=replace(launch(asdict(served), workers + replicas), pins=pins),
    )


def _digest(*parts: object) -> str:
    return short_digest(json.dumps(parts, sort_keys=True).encode())
