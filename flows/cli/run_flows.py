"""The commands that run a flow: each checks its settings before Prefect starts, and prints the outcome."""

from branchwise.flows import cascade, deploy, evaluate, pipeline, quantize, sweep
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.cli.results import print_cascade, print_evaluation, print_pipeline, print_sweep
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import print_table
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.train_prm import flow as train_prm

_TRAINING = ("auroc_within", "step_auroc", "calibration_error", "lift", "first_error_f1")
_FP8 = ("size_ratio", "spearman", "mean_drift", "max_drift", "weighted_accuracy_change")


def run_evaluate(invocation: Invocation) -> None:
    if len(jobs := invocation.jobs) == 1 and jobs[0].cascade.stages and not jobs[0].url:
        _run_cascade(jobs[0])
        return
    for settings in jobs:
        evaluate.prepare(settings)
    connect()
    if len(jobs) == 1:
        print_evaluation(run := evaluate.evaluate_flow(jobs[0]))
    else:
        print_sweep(run := sweep.sweep_flow(lambda: jobs), jobs[0].choose)
    run.print_whereabouts()


def _run_cascade(settings: Settings) -> None:
    cascade.prepare(settings)
    connect()
    print_cascade(run := cascade.cascade_flow(settings))
    run.print_whereabouts()


def run_pipeline(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        pipeline.prepare(settings)
        train_prm.warn_of_unused(settings.train, settings.pipeline.verifiers)
        connect()
        print_pipeline(run := pipeline.pipeline_flow(settings))
        for verifier in run.summary["verifiers"].values():
            print(f"\n{train_prm.describe(verifier)}")
        run.print_whereabouts()


def run_train_prm(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        train_prm.prepare(settings)
        train_prm.warn_of_unused(settings.train, [settings.verifier.kind])
        connect()
        run = train_prm.train_prm_flow(settings)
        rows = [[name, *(_cell(found, key) for key in _TRAINING)] for name, found in run.summary["metrics"].items()]
        print_table(["held-out labels", *_TRAINING], rows)
        print(f"\n{train_prm.describe(run.summary)}")
        run.print_whereabouts()


def run_quantize(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        quantize.prepare(settings)
        connect()
        summary = (run := quantize.quantize_flow(settings)).summary
        print_table(["FP8 against its parent", ""], [[key, f"{summary[key]:.4f}"] for key in _FP8 if key in summary])
        print(f"\n{train_prm.describe(summary)}")
        run.print_whereabouts()


def run_deploy(invocation: Invocation) -> None:
    deploy.prepare(invocation.only_job)
    connect()
    run = deploy.deploy_flow(invocation.only_job)
    print(deploy.describe(run.summary))
    run.print_whereabouts()


def _cell(metrics: dict[str, float], key: str) -> str:
    interval = f" ({metrics[f'{key}_low']:.3f} to {metrics[f'{key}_high']:.3f})" if f"{key}_low" in metrics else ""
    return f"{metrics[key]:.3f}{interval}" if key in metrics else "-"
