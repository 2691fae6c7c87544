"""From settings to a release: one version of what a gateway serves."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.engine.files import short_digest
from branchwise.engine.generators import identify
from branchwise.engine.serving.config import Release
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.home import home
from branchwise.flows.resources.launch import launch
from branchwise.flows.resources.stages import check_stages, pin_stages, stages_digest
from branchwise.flows.resources.verifiers import verifier_digest

log = logging.getLogger(__name__)


def make_release(settings: Settings, stored: VerifierRef | None) -> Release:
    """It names the verifier's folder, so that a worker which starts again gets the same version, with no registry."""
    settings.check_servable()
    for warning in settings.advice:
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
    # What each worker must find whenever it starts. It travels in the config, which a gateway of any version passes on.
    pinned = {"model": identify(settings.model), "verifier": verifier_digest(settings, stored)}
    pinned |= {"plugins": settings.plugin_digest("search"), "reward_model": stored.digest if stored else None}
    pinned |= {"stages": stages_digest(settings)}
    loaded = [asdict(settings.model), asdict(settings.kv), settings.tensor_parallel, settings.plugin_digest("search")]
    replicas, workers, source = settings.replicas or 1, 0, settings.verifier.uri
    if stored:
        workers = (stored.separate and not settings.verifier.times) * (
            1 if settings.verifier.workers is None else settings.verifier.workers
        )
        source = stored.location
    return Release(
        model=settings.model.name,
        generator=short_digest(json.dumps([pinned["model"], *loaded, asdict(settings.cluster)]).encode()),
        verifier=stored.uri if stored else settings.verifier._target_ or settings.verifier.kind,
        replicas=replicas,
        scorers=workers,
        budget=settings.budget,
        concurrency=settings.concurrency,
        serve=settings.serve,
        launch=launch(asdict(settings.with_verifier(uri=source, workers=0)) | {"release": pinned}, workers + replicas),
    )
