"""From settings to a release: one version of what a gateway serves."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

from branchwise.engine.files import short_digest
from branchwise.engine.models import checkpoint
from branchwise.engine.serving.config import Release
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.launch import launch
from branchwise.flows.resources.models import VerifierRef, load_engine, other_steps

log = logging.getLogger(__name__)


def make_release(settings: Settings, stored: VerifierRef | None) -> Release:
    """It names the verifier's folder, so that a worker which starts again gets the same version, with no registry."""
    settings.check_servable()
    for warning in other_steps(settings, stored) + settings.advice:
        log.warning("%s", warning)
    if settings.model.url:
        weights = load_engine(settings).generator.fingerprint
    else:
        checkpoint.read_config(settings.model.name)
        weights = checkpoint.Weights(settings.model.name).fingerprint()
    loaded = [asdict(settings.model), asdict(settings.kv), settings.tensor_parallel, settings.plugin_digest("search")]
    replicas, workers, source = settings.replicas or 1, 0, settings.verifier.uri
    if stored:
        workers = (stored.separate and not settings.verifier.times) * (
            1 if settings.verifier.workers is None else settings.verifier.workers
        )
        source = str(Path(stored.source).absolute()) if Path(stored.source).exists() else stored.source
    return Release(
        model=settings.model.name,
        generator=short_digest(json.dumps([weights, *loaded, asdict(settings.cluster)]).encode()),
        verifier=stored.uri if stored else settings.verifier._target_ or settings.verifier.kind,
        replicas=replicas,
        scorers=workers,
        budget=settings.budget,
        concurrency=settings.concurrency,
        serve=settings.serve,
        launch=launch(asdict(settings.with_verifier(uri=source, workers=0)), workers + replicas),
    )
