"""The commands that run a flow: each checks its settings before Prefect starts, and prints the outcome."""

from typing import Any

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.evaluation.summary import RunSummary
from branchwise.flows import cascade, deploy, evaluate, pipeline, quantize, sweep
from branchwise.flows.cli.decision import latency_cell, print_decision
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import print_table
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.runs.run import Run
from branchwise.flows.train_prm import flow as train_prm

_EVALUATION = ("strategy", "problems", "accuracy", "95% interval", "tokens/problem", "TFLOP", "seconds")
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


def print_evaluation(run: Run) -> None:
    print_table(_EVALUATION, [_cells(run.summary)])


def print_sweep(run: Run, limits: Limits) -> None:
    parts = [Evaluation.read(run.folder / part, str(run.folder / part)) for part in run.summary["parts"]]
    rows = [
        [*_cells(row), row["scale"], str(row["seed"]), latency_cell(part)]
        for row, part in zip(run.summary["evaluations"], parts, strict=True)
    ]
    print_table([*_EVALUATION, "budget", "seed", "p90"], rows)
    if len({part.summary["data_digest"] for part in parts}) == 1:
        print_decision(parts, limits)
    elif str(limits):
        print("\nThese runs are on different problems, so none is called the best.")


def _run_cascade(settings: Settings) -> None:
    cascade.prepare(settings)
    connect()
    summary = (run := cascade.cascade_flow(settings)).summary
    parts = [Evaluation.read(run.folder / part, part).summary for part in summary["parts"]]
    rows = [
        [*_cells(part | {"strategy": f"{name} alone"}), str(count)]
        for part, (name, count) in zip(parts, summary["answered_by"].items(), strict=True)
    ]
    print_table([*_EVALUATION, "answers in the cascade"], [*rows, [*_cells(summary), ""]])
    run.print_whereabouts()


def run_pipeline(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        pipeline.prepare(settings)
        train_prm.warn_of_unused(settings.train, settings.pipeline.verifiers)
        connect()
        run = pipeline.pipeline_flow(settings)
        rows = [[*_cells(row), _gain(row)] for row in run.summary["evaluations"].values()]
        print_table([*_EVALUATION, "over majority (95%)"], rows)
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


def _cells(document: dict[str, Any]) -> list[str]:
    summary = RunSummary.of(document)
    return [
        summary.strategy,
        str(summary.problems),
        f"{summary.accuracy:.1%}",
        f"{summary.accuracy_low:.1%} to {summary.accuracy_high:.1%}",
        f"{summary.generated_tokens / summary.problems:.0f}",
        "-" if summary.flops is None else f"{summary.flops / 1e12:.1f}",
        f"{summary.seconds:.0f}",
    ]


def _gain(row: dict[str, Any]) -> str:
    return f"{row['gain']:+.1%} ({row['gain_low']:+.1%} to {row['gain_high']:+.1%})" if "gain" in row else ""


def _cell(metrics: dict[str, float], key: str) -> str:
    interval = f" ({metrics[f'{key}_low']:.3f} to {metrics[f'{key}_high']:.3f})" if f"{key}_low" in metrics else ""
    return f"{metrics[key]:.3f}{interval}" if key in metrics else "-"
