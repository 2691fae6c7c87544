"""`tune`: prints the recommendation, and the command that uses it."""

import shlex

from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.process.console import plain
from branchwise.flows.runs.prefect_api import connecting
from branchwise.flows.tune.flow import tune_flow
from branchwise.flows.tune.plan import prepare


def main(invocation: Invocation) -> None:
    with connecting():
        prepare(invocation.only_job)
    run = tune_flow(invocation.only_job)
    print(plain(run.summary["recommendation"]))
    if run.summary["best"]:
        options = shlex.join(["--config-dir", str(run.folder), "--config-name", "best"])
        print(plain(f"\nTo use it, give a command these options:\n  {options}"))
    run.print_whereabouts()
