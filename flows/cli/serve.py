"""`serve`: resolves what the settings name, and then becomes the gateway."""

import os
import sys
from dataclasses import asdict

from branchwise.engine.serving.server import listen
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.resources import gateway_main as gateway
from branchwise.flows.resources.release import make_release
from branchwise.flows.resources.verifiers import locate_verifier


def main(invocation: Invocation) -> None:
    settings = invocation.only_job
    listen(settings.serve).close()  # before any download
    release = make_release(settings, locate_verifier(settings))
    # In place of this process, which has imported torch to check the settings. Its id and its signals stay.
    with gateway.arguments(config=asdict(release.serve), release=asdict(release)) as arguments:
        os.dup2(arguments.fileno(), 0)
    os.execv(sys.executable, gateway.COMMAND)
