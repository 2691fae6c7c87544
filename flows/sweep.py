"""`evaluate --multirun`: each combination as a nested run, and accuracy against compute for them all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from prefect import flow

from branchwise.engine.evaluation.comparison import FLOPS, curves, labels, unit_of
from branchwise.engine.evaluation.report import REPORT, Source, chart, write_report
from branchwise.flows import evaluate
from branchwise.flows.config.settings import Settings
from branchwise.flows.runs.prefect_api import stage
from branchwise.flows.runs.run import Run, fingerprint, open_run


@flow(name="sweep", validate_parameters=False)
def sweep_flow(settings: Callable[[], Sequence[Settings]]) -> Run:
    """Jobs that were given no folders of their own go into numbered ones, inside the sweep's."""
    jobs = settings()  # not a parameter themselves: Prefect stores those, and refuses as few as 150 jobs for their size
    first = jobs[0]
    output = first.output and str(Path(first.output).parent)
    numbered = all(job.output == (output and str(Path(output, str(number)))) for number, job in enumerate(jobs))
    own = replace(first, output=output if numbered else None, experiment=first.experiment or "branchwise-evaluate")
    name = f"sweep of {len(jobs)}, {first.model_name} on {first.data.name}"
    with open_run("sweep", name, own, jobs=fingerprint(*jobs)) as run:
        parts: dict[int, Run] = {}
        # Even when finished, so that each checks that its data is the same.
        for number, job in sorted(enumerate(jobs), key=lambda entry: _reach(entry[1]), reverse=True):
            folder = str(run.folder / str(number)) if numbered else job.output
            parts[number] = evaluate.evaluate_flow(replace(job, output=folder, run_name=None), list(parts.values()))
        if not run.finished:
            publish(run, [parts[number] for number in range(len(jobs))])
    return run


def _reach(job: Settings) -> tuple[float, ...]:
    """Greater for a job whose steps are likelier to hold another's, and which should therefore run before it."""
    return job.budget, job.search_name == "best_of_n", job.search.get("n") or math.inf, job.verifier.stored


@stage
def publish(run: Run, parts: Sequence[Run]) -> None:
    sources = [Source.read(part.folder, part.name) for part in parts]
    evaluations = [source.evaluation for source in sources]
    metric, scale = ("accuracy_by_mflop", 1e6) if unit_of(evaluations) is FLOPS else ("accuracy_by_tokens", 1)
    for label, curve in curves(evaluations).items():
        for point in curve:
            run.tracker.log_metrics({metric: point.accuracy}, round(point.cost / scale), f"{label}/")
    chart.save_picture(evaluations, run.folder / "scaling.png")
    write_report(run.folder / REPORT, run.name, sources)
    run.tracker.log_files(run.folder / "scaling.png", run.folder / REPORT)
    rows = [
        each.summary | {"strategy": label, "scale": each.scale}
        for each, label in zip(evaluations, labels(evaluations), strict=True)
    ]
    run.finish({"evaluations": rows, "parts": [run.place_of(part) for part in parts]})
