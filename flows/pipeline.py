"""`pipeline`: train verifiers, then evaluate a search with each, beside greedy decoding and majority voting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import Evaluation, difference
from branchwise.engine.evaluation.decision import Limits, best_within, most_accurate
from branchwise.engine.evaluation.recommendation import Recommendation, recommend
from branchwise.engine.evaluation.report import REPORT, Source, paired, write_report
from branchwise.flows import deploy, evaluate, quantize
from branchwise.flows.config.checks import check_servable
from branchwise.flows.config.settings import RegistrySettings, Settings
from branchwise.flows.config.verifier import VerifierKind, VerifierSettings
from branchwise.flows.resources import deployment
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run
from branchwise.flows.train_prm import flow as train_prm
from branchwise.flows.train_prm.labels import LABELS


@run_flow("pipeline")
def pipeline_flow(settings: Settings) -> Run:
    settings = replace(settings, experiment=settings.experiment or "branchwise-pipeline")
    with open_run("pipeline", f"pipeline, {settings.model_name} on {settings.data.name}", settings) as run:
        if not run.finished:
            made, searches = _make_verifiers(run, settings)
            seen = evaluate.trained_on_by_any(searches.values())
            evaluations = {
                name: evaluate.evaluate_flow(_within(run, f"evaluate-{name}", _testing(search)), others_trained_on=seen)
                for name, search in (_baselines(settings) | searches).items()
            }
            refusal = None
            if settings.pipeline.deploy:
                served = _evaluate_deployed(run, _testing(list(searches.values())[-1]), seen)
                if isinstance(served, Run):
                    evaluations["deployed"] = served
                else:
                    refusal = served
            compare(run, made, evaluations, refusal)
    return run


def prepare(settings: Settings) -> None:
    """Checks the late stages before the first one starts."""
    if settings.data.split:
        raise InputError("The pipeline trains on one split and tests on the other. Leave data.split unset.")
    evaluate.prepare(_testing(_baselines(settings)["majority"]))
    if settings.pipeline.deploy:
        check_servable(settings)
    for own in _each_verifier(settings):
        if own.verifier.kind == "orm" and getattr(own.algorithm, "needs_verifier", False):
            raise InputError("This search ranks steps, and an ORM scores whole solutions. Set search=best_of_n.")
        if _is_trained(own):
            train_prm.prepare(_training(own))
        else:
            evaluate.prepare(_testing(own))


def _make_verifiers(run: Run, settings: Settings) -> tuple[dict[str, Run], dict[str, Settings]]:
    """Returns the runs that made them, and a search with each: a version that the gate refused is evaluated too."""
    made: dict[str, Run] = {}
    searches: dict[str, Settings] = {}
    labels = settings.labels
    for own in _each_verifier(settings):
        kind = own.verifier.kind
        if _is_trained(own):
            made[kind] = train_prm.train_prm_flow(_within(run, f"train-{kind}", _training(replace(own, labels=labels))))
            labels = replace(labels, path=labels.path or str(made[kind].folder / LABELS))  # sampled once for all
            own = _using(own, made[kind])
        searches[kind] = own
        if settings.pipeline.quantize and kind in ("prm", "orm"):
            made[f"{kind}-fp8"] = quantize.quantize_flow(_within(run, f"quantize-{kind}", own))
            searches[f"{kind}-fp8"] = _using(own, made[f"{kind}-fp8"])
    return made, searches


def _evaluate_deployed(run: Run, settings: Settings, seen: evaluate.Families) -> Run | str:
    """Evaluates through a deployment that ends with this stage, or returns why the release was refused.

    A resumed run needs a new deployment, and so new folders.
    """
    suffixes = (f"-{attempt}" * (attempt > 1) for attempt in count(1))
    suffix = next(each for each in suffixes if not (run.folder / f"deploy{each}").exists())
    with deployment.temporary(settings.serve) as own:
        try:
            deploy.deploy_flow(_within(run, f"deploy{suffix}", replace(settings, serve=own.config)))
        except InputError:
            if not (attempt := replace(run, folder=run.folder / f"deploy{suffix}")).finished:
                raise
            return str(attempt.summary["reason"])
        served = _within(run, f"evaluate-deployed{suffix}", replace(settings, url=own.config.url))
        return evaluate.evaluate_flow(served, others_trained_on=seen)


@stage
def compare(run: Run, made: dict[str, Run], evaluations: dict[str, Run], refusal: str | None) -> None:
    read = paired([Source.read(evaluation.folder, name) for name, evaluation in evaluations.items()])
    sources = dict(zip(evaluations, read, strict=True))
    rows, majority = {}, sources["majority"]
    for name, source in sources.items():
        rows[name] = dict(source.evaluation.summary)
        if name != "majority":
            gain = difference(sources[name].evaluation, majority.evaluation).gain
            rows[name] |= {"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high}
        headline = {key: value for key, value in rows[name].items() if key.startswith(("accuracy", "gain", "flops"))}
        run.tracker.log_metrics(headline, prefix=f"{name}/")
    advice = recommendation([source.evaluation for source in read])
    others = (each for each in sources.values() if each != majority)
    write_report(run.folder / REPORT, run.name, [majority, *others], advice)
    run.tracker.log_files(run.folder / REPORT)
    parts = [run.place_of(evaluation.folder) for evaluation in evaluations.values()]
    best = best_within([source.evaluation for source in read], Limits())
    summary = {"evaluations": rows, "verifiers": {name: maker.summary for name, maker in made.items()}, "parts": parts}
    run.finish(summary | {"best": None if best is None else list(rows)[best], "deploy_refused": refusal})


def recommendation(evaluations: Sequence[Evaluation]) -> Recommendation:
    """Recommends a search only if it is clearly better than greedy decoding, which comes first and costs the least."""
    runs = {run.summary["strategy"]: run for run in evaluations if "served.url" not in run.setup}
    greedy, *searches = runs.values()
    better = [run for run in searches if difference(run, greedy).verdict == "better"]
    if not better and greedy.against_constant == "better":
        note = "No search is clearly better than greedy decoding here. A higher data.limit can show a smaller gain."
        return replace(recommend(runs, Limits(), "greedy"), notes=[note])
    candidates = better or list(runs.values())
    return recommend(runs, Limits(), candidates[most_accurate(candidates, Limits()) or 0].summary["strategy"])


def _each_verifier(settings: Settings) -> Iterator[Settings]:
    """`verifier.uri` stands in for the training of its own kind. Each kind has a registered model of its own."""
    kinds: list[VerifierKind] = list(dict.fromkeys(settings.pipeline.verifiers))
    for kind in kinds:
        uri, name = settings.verifier.uri if kind == settings.verifier.kind else None, settings.registry.name
        registry = RegistrySettings(f"{name}-{kind}" if name and len(kinds) > 1 else name)
        yield replace(settings.with_verifier(kind=kind, uri=uri), registry=registry)


def _baselines(settings: Settings) -> dict[str, Settings]:
    plain = replace(settings, verifier=VerifierSettings(kind="none"), vote="majority", aggregation=None)
    return {
        "greedy": replace(plain, search={"_target_": "branchwise.engine.Greedy"}),
        "majority": replace(plain, search={"_target_": "branchwise.engine.BestOfN", "n": None}),
    }


def _is_trained(settings: Settings) -> bool:
    return settings.verifier.stored and not settings.verifier.uri


def _training(settings: Settings) -> Settings:
    return replace(settings, data=replace(settings.data, split="train"))


def _testing(settings: Settings) -> Settings:
    return replace(settings, data=replace(settings.data, split="test"))


def _using(settings: Settings, maker: Run) -> Settings:
    return settings.with_verifier(uri=maker.summary["uri"])


def _within(run: Run, name: str, settings: Settings) -> Settings:
    return replace(settings, output=str(run.folder / name), run_name=None)
