"""The commands that train and deploy. Each checks its settings before its flow starts, and prints the outcome."""

from branchwise.flows import deploy, pipeline, quantize
from branchwise.flows.cli.decision import print_how_to_serve
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.cli.results import print_pipeline, read_parts
from branchwise.flows.process.console import plain, print_table
from branchwise.flows.runs.prefect_api import connecting
from branchwise.flows.train_prm import flow as train_prm

_TRAINING = ("auroc_within", "step_auroc", "calibration_error", "lift", "first_error_f1")
_FP8 = ("size_ratio", "spearman", "mean_drift", "max_drift", "weighted_accuracy_change")


def run_pipeline(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        with connecting():
            pipeline.prepare(settings)
        train_prm.warn_of_unused(settings.train, settings.pipeline.verifiers)
        print_pipeline(run := pipeline.pipeline_flow(settings))
        for verifier in run.summary["verifiers"].values():
            print(f"\n{train_prm.describe(verifier)}")
        run.print_whereabouts()
        print(plain(f"\n{(advice := pipeline.recommendation(parts := read_parts(run)))}"))
        if advice.best:
            print("\nTo serve it, or with `solve QUESTION` in place of `deploy` to try it:")
            print_how_to_serve(next(part for part in parts if part.summary["strategy"] == advice.best))


def run_train_prm(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        with connecting():
            train_prm.prepare(settings)
        train_prm.warn_of_unused(settings.train, [settings.verifier.kind])
        run = train_prm.train_prm_flow(settings)
        rows = [[name, *(_cell(found, key) for key in _TRAINING)] for name, found in run.summary["metrics"].items()]
        print_table(["held-out labels", *_TRAINING], rows)
        print(f"\n{train_prm.describe(run.summary)}")
        run.print_whereabouts()


def run_quantize(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        with connecting():
            quantize.prepare(settings)
        summary = (run := quantize.quantize_flow(settings)).summary
        print_table(["FP8 against its parent", ""], [[key, f"{summary[key]:.4f}"] for key in _FP8 if key in summary])
        print(f"\n{train_prm.describe(summary)}")
        run.print_whereabouts()


def run_deploy(invocation: Invocation) -> None:
    with connecting():
        deploy.prepare(invocation.only_job)
    run = deploy.deploy_flow(invocation.only_job)
    print(deploy.describe(run.summary))
    run.print_whereabouts()


def _cell(metrics: dict[str, float], key: str) -> str:
    interval = f" ({metrics[f'{key}_low']:.3f} to {metrics[f'{key}_high']:.3f})" if f"{key}_low" in metrics else ""
    return f"{metrics[key]:.3f}{interval}" if key in metrics else "-"
