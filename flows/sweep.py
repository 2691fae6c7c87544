"""`evaluate --multirun`: each combination as a nested run, and accuracy against compute for them all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import FLOPS, curves, labels, unit_of
from branchwise.engine.evaluation.decision import Limits, best_within
from branchwise.engine.evaluation.report import REPORT, Source, chart, paired, write_report
from branchwise.engine.evaluation.run import PREDICTIONS
from branchwise.engine.search.prompt import Prompt
from branchwise.flows import evaluate
from branchwise.flows.config.reference import short_name
from branchwise.flows.config.settings import Settings
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, fingerprint, nested_in, open_run
from branchwise.flows.tracking.tracker import flatten

_NAMED = "output", "budget", "search._target_", "verifier.kind", "pipeline.verifiers", "model.name"


@run_flow("sweep")
def sweep_flow(settings: Callable[[], Sequence[Settings]]) -> Run:
    """Jobs that were given no folders of their own go into numbered ones, inside the sweep's."""
    jobs = settings()  # not a parameter themselves: Prefect stores those, and refuses as few as 150 jobs for their size
    first = jobs[0]
    output = first.output and str(Path(first.output).parent)
    numbered = all(job.output == (output and str(Path(output, str(number)))) for number, job in enumerate(jobs))
    own = replace(first, output=output if numbered else None, experiment=first.experiment or "branchwise-evaluate")
    name = _name([job.model.name for job in jobs], [job.data.name for job in jobs])
    with open_run("sweep", name, own, jobs=fingerprint(*jobs)) as run:
        parts: dict[int, Run] = {}
        names, seen = _labels(jobs), evaluate.trained_on_by_any(jobs)
        # Even when finished, so that each checks that its data is the same.
        for number, job in sorted(enumerate(jobs), key=lambda entry: _reach(entry[1]), reverse=True):
            folder = str(run.folder / str(number)) if numbered else job.output
            earlier = [] if first.choose.max_latency else list(parts.values())  # a replay has no latency
            placed = replace(job, output=folder, run_name=None)
            parts[number] = evaluate.evaluate_flow(placed, earlier, names[number], seen)
        if not run.finished:
            publish(run, [parts[number].folder for number in range(len(jobs))], first.choose)
    return run


@run_flow("sweep")
def driven_sweep_flow(settings: Settings, drive: Callable[[Run], None]) -> Run:
    """`drive` has one of Hydra's sweepers call `trial`. What it will try is not known, so it cannot be resumed."""
    if settings.output and _trials(Path(settings.output).expanduser()):
        raise InputError(f"{settings.output} holds another sweep, and a sweeper starts afresh. Choose another output.")
    own = replace(settings, experiment=settings.experiment or "branchwise-evaluate")
    with open_run("sweep", f"sweep on {own.data.name}", own) as run:
        drive(run)
        trials = _trials(run.folder)
        name = own.run_name or _name([each.identity["model"]["name"] for each in trials], [own.data.name])
        publish(replace(run, name=name), [each.folder for each in trials], own.choose)
    return run


def trial(sweep: Path, job: Settings, label: str) -> Run:
    """Runs one job. It finds the others in the sweep's folder, since a launcher may run it in another process."""
    with nested_in(Run.at(sweep).tracker):
        return evaluate.evaluate_flow(
            replace(job, run_name=None), [] if job.choose.max_latency else _trials(sweep), label
        )


def _trials(sweep: Path) -> list[Run]:
    """Returns the finished trials, in the order of their numbers."""
    folders = {path.parent for path in sweep.glob(f"*/**/{PREDICTIONS}")}
    return [
        run for folder in sorted(folders, key=lambda path: (len(str(path)), path)) if (run := Run.at(folder)).finished
    ]


def _name(models: Sequence[str], data: Sequence[str]) -> str:
    """Names a sweep, given the model of each job and the data sets."""
    names = map(short_name, dict.fromkeys(models))
    return f"sweep of {len(models)}, {', '.join(names)} on {', '.join(dict.fromkeys(data))}"


def _labels(jobs: Sequence[Settings]) -> list[str]:
    """Returns each job's number, with the first few settings that vary and that a run's name lacks."""
    presets = {prompt: {"prompt": name} for name, prompt in Prompt.presets().items()}
    by_name = all(job.prompt in presets for job in jobs)
    configs = [dict(flatten(asdict(job) | (presets[job.prompt] if by_name else {}))) for job in jobs]
    shared = (key for key in configs[0] if key not in _NAMED and all(key in config for config in configs))
    swept = [key for key in shared if len({config[key] for config in configs}) > 1][:3]
    return [" ".join([f"#{n}", *(f"{key}={own[key]:.30}" for key in swept)]) for n, own in enumerate(configs)]


def _reach(job: Settings) -> tuple[float, ...]:
    """Ranks a job higher if others are likelier to be able to replay its steps, so that it runs before them."""
    return job.budget, job.search_name == "best_of_n", job.search.get("n") or math.inf, job.verifier.stored


@stage
def publish(run: Run, parts: Sequence[Path], limits: Limits) -> None:
    sources = paired([Source.read(part, run.place_of(part)) for part in parts])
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
    same_data = len({each.summary["data_digest"] for each in evaluations}) == 1
    if (best := best_within(evaluations, limits) if same_data else None) is not None:
        run.tracker.log_metrics({"best_accuracy": evaluations[best].accuracy})
        run.tracker.set_tags(best_run_id=rows[best]["mlflow_run_id"])
    run.finish({"evaluations": rows, "parts": [run.place_of(part) for part in parts], "best": best})
