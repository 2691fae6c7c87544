"""`evaluate cascade=NAME`: each stage alone as a nested run, and from those the cascade at every threshold."""

from dataclasses import asdict, replace

from branchwise.engine.cascade import require_calibrated
from branchwise.engine.evaluation.cascade import StageResults
from branchwise.engine.evaluation.report import REPORT, Source, paired, write_report
from branchwise.engine.evaluation.run import PREDICTIONS, TREES
from branchwise.engine.evaluation.summary import Description, RunSummary
from branchwise.flows import evaluate
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.stages import check_stages
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run


@run_flow("cascade")
def cascade_flow(settings: Settings, others_trained_on: evaluate.Families | None = None) -> Run:
    name = f"cascade {' > '.join(settings.cascade.stages)} on {settings.data.name}"
    with open_run("evaluate", name, settings) as run:
        seen = evaluate.trained_on_by_any(settings.stages.values(), others_trained_on)
        parts = {  # even when finished, so that each checks that its data and its models are the same
            label: evaluate.evaluate_flow(
                replace(own, output=str(run.folder / f"stage-{label}"), run_name=None), others_trained_on=seen
            )
            for label, own in settings.stages.items()
        }
        if not run.finished:
            publish(run, settings, parts)
    return run


def prepare(settings: Settings) -> None:
    """The first stage is checked last, so that it stays loaded."""
    check_stages(settings)
    for position, (name, own) in enumerate(reversed(settings.stages.items())):
        evaluate.prepare(own)
        if position:
            require_calibrated(name, open_verifier(own, locate_verifier(own)))


@stage
def publish(run: Run, settings: Settings, parts: dict[str, Run]) -> None:
    stages = paired([_named(Source.read(part.folder, part.name), name) for name, part in parts.items()])
    given, alone = settings.cascade.thresholds, [source.evaluation.summary for source in stages]
    results = StageResults({name: part.folder for name, part in parts.items()}, given)
    suggested = results.choose(settings.cascade.max_loss)
    thresholds = [suggested if threshold is None else threshold for threshold in given]
    summary, answered = results.write(
        run.folder,
        thresholds,
        settings.active_task,
        resumed_problems=0,
        left_out_problems=alone[0]["left_out_problems"],
        page_size=None,
        kv_heads_per_rank=[],
        data_digest=alone[0]["data_digest"],
    )
    setup = {f"{name}.{key}": x for name, each in zip(parts, alone, strict=True) for key, x in each["setup"].items()}
    setup |= {f"{name}.threshold": repr(threshold) for name, threshold in zip(parts, thresholds, strict=False)}
    budget = sum(each["budget"] for each in alone)
    description = Description(f"cascade {' > '.join(parts)}", None, setup, budget, settings.seed)
    document = asdict(RunSummary(**vars(description), **vars(summary)))
    document |= {"seconds": sum(each["seconds"] for each in alone), "answered_by": answered, "curve": results.curve()}
    document |= {"thresholds": thresholds, "suggested_threshold": suggested}
    document["parts"] = [run.place_of(part.folder) for part in parts.values()]
    if None in given:
        names = (f"cross_validated_accuracy{suffix}" for suffix in ("", "_low", "_high"))
        document |= zip(names, results.cross_validated(settings.cascade.max_loss), strict=True)
    write_report(run.folder / REPORT, run.name, [*stages[::-1], Source.unpublished(run.folder, run.name, document)])
    run.tracker.log_files(run.folder / PREDICTIONS, run.folder / TREES, run.folder / REPORT)
    run.tracker.log_metrics(answered, prefix="answered_by/")
    run.finish(document)


def _named(source: Source, name: str) -> Source:
    summary = source.evaluation.summary | {"strategy": f"{name} alone"}
    return source._replace(evaluation=replace(source.evaluation, summary=summary))
