"""`evaluate`: one run, a cascade or a sweep."""

from branchwise.flows import evaluate
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.cli.results import print_cascade, print_evaluation, print_sweep
from branchwise.flows.runs.prefect_api import connecting


def main(invocation: Invocation) -> None:
    first, *others = jobs = invocation.jobs
    if first.cascade.stages and not (others or first.url):
        from branchwise.flows import cascade

        with connecting():
            cascade.prepare(first)
        print_cascade(run := cascade.cascade_flow(first))
    else:
        with connecting():
            for settings in jobs:
                evaluate.prepare(settings)
        if others:
            from branchwise.flows import sweep

            print_sweep(run := sweep.sweep_flow(lambda: jobs), first.choose)
        else:
            print_evaluation(run := evaluate.evaluate_flow(first))
    run.print_whereabouts()
