"""`serve`: resolves what the settings name, and then becomes the gateway."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from branchwise.engine.files import short_digest
from branchwise.engine.models import checkpoint
from branchwise.engine.serving.config import Release
from branchwise.engine.serving.server import listen
from branchwise.flows.config import plugins
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources import gateway_main as gateway
from branchwise.flows.resources.models import VerifierRef, launch, locate_verifier, warn_of_other_steps


def main(settings: Settings) -> None:
    listen(settings.serve).close()  # before any download
    release = make_release(settings, locate_verifier(settings))
    # In place of this process, which has imported torch to check the settings. Its id and its signals stay.
    with gateway.orders(release=asdict(release)) as orders:
        os.dup2(orders.fileno(), 0)
    os.execv(sys.executable, gateway.COMMAND)


def make_release(settings: Settings, stored: VerifierRef | None) -> Release:
    """It names the verifier's folder, so that a worker which starts again gets the same version, with no registry."""
    settings.serve.admit(settings.budget)
    warn_of_other_steps(settings, stored)
    checkpoint.read_config(settings.model.name)
    weights = checkpoint.Weights(settings.model.name).fingerprint()
    loaded = [asdict(settings.model), asdict(settings.kv), settings.tensor_parallel, plugins.digest(settings.search)]
    replicas, workers, source = settings.replicas or 1, 0, None
    if stored:
        workers = stored.separate * (1 if settings.verifier.workers is None else settings.verifier.workers)
        source = str(Path(stored.source).absolute()) if Path(stored.source).exists() else stored.source
    return Release(
        model=settings.model.name,
        generator=short_digest(json.dumps([weights, *loaded, asdict(settings.cluster)]).encode()),
        verifier=stored.uri if stored else settings.verifier.kind,
        replicas=replicas,
        scorers=workers,
        budget=settings.budget,
        concurrency=settings.concurrency,
        serve=settings.serve,
        launch=launch(asdict(settings.with_verifier(uri=source, workers=0)), workers + replicas),
    )
