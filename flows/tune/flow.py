"""`tune`: sample once for each model and prompt, replay the searches, choose the best buy, and confirm it."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import Evaluation, difference
from branchwise.engine.evaluation.recommendation import Recommendation, recommend
from branchwise.engine.evaluation.report import REPORT, Source, paired, write_report
from branchwise.engine.evaluation.run import sampled_tokens
from branchwise.engine.files import atomic_write, read_document, short_digest, write_document
from branchwise.engine.tuning.choice import FORMAT_VERSION, Choice, choose
from branchwise.engine.tuning.heads import fit_head
from branchwise.engine.tuning.pool import Pool, Setup
from branchwise.engine.tuning.race import Race
from branchwise.flows.config.compose import to_yaml, versioned
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.validation import validate
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run
from branchwise.flows.tune.confirm import Confirmation
from branchwise.flows.tune.plan import Plan, prepare
from branchwise.flows.tune.setups import HEADS, open_setup

log = logging.getLogger(__name__)

BEST, _CHOICE, _POOLS = "best.yaml", "choice.json", "pools"
_NOT_SERVABLE = (
    "A gateway runs no tests, so this is for evaluate and solve. "
    "For one that serve and deploy take, tune with tune.verifiers=[confidence,head]."
)


@run_flow("tune")
def tune_flow(settings: Settings) -> Run:
    plan = stage(prepare)(settings)
    models = ", ".join(dict.fromkeys(own.model_name for own in plan.setups.values()))
    with open_run("tune", f"tune {models} on {settings.data.name}", settings, **plan.digests()) as run:
        if not run.finished:
            log.info("%s", plan.cost)
            setups = {
                name: open_setup(name, own, plan.training, short_digest(f"{run.tracker.key} {name}".encode()))
                for name, own in plan.setups.items()
            }
            if not (run.folder / _CHOICE).exists():
                race = Race(
                    [Pool(own, plan.training, run.folder / _POOLS / own.name) for own in setups.values()], plan.rules
                )
                stage(Race.decode_greedily)(race)
                stage(Race.sample)(race)
                fit_heads(run, race)
                write_document(run.folder / _CHOICE, FORMAT_VERSION, asdict(stage(choose)(race)))
            choice = validate(Choice, read_document(run.folder / _CHOICE, FORMAT_VERSION), _CHOICE)
            publish(run, plan, choice, _confirm(run, plan, choice, setups))
    return run


@stage
def fit_heads(run: Run, race: Race) -> None:
    for pool in race.searching:
        if pool.setup.fit:
            verdict = fit_head(pool, run.folder / HEADS / pool.setup.name)
            race.note(pool, f"has {'a' if verdict.passed else 'no'} head that passes the gate. {verdict.reason}")


def _confirm(run: Run, plan: Plan, choice: Choice, setups: Mapping[str, Setup]) -> Confirmation:
    confirmation = Confirmation(run, plan, choice, setups)
    if not confirmation.is_affordable:
        raise InputError(
            f"tune.max_tokens={plan.rules.cap} leaves too few tokens for one test problem. "
            "Raise it, with another output."
        )
    confirmation.evaluate_all()
    return confirmation


@stage
def publish(run: Run, plan: Plan, choice: Choice, confirmation: Confirmation) -> None:
    done = {"greedy": confirmation.done["greedy"]} | confirmation.done  # the report's baseline comes first
    sources = paired([Source.read(each.run.folder, each.label) for each in done.values()])
    runs = {role: source.evaluation for role, source in zip(done, sources, strict=True)}
    tokens = choice.sampled_tokens + sampled_tokens(run.folder)
    advice = _recommend(plan, choice, runs, confirmation.pick, tokens)
    best = next((role for role, each in done.items() if each.label == advice.best), None)
    if best:
        if any(own.verifier.runs_tests for own in (done[best].settings, *done[best].settings.stages.values())):
            advice = replace(advice, sentences=[*advice.sentences, _NOT_SERVABLE])
        _save_best(run, done[best].settings)
        run.tracker.log_metrics({"best_accuracy": runs[best].accuracy})
        run.tracker.set_tags(best_run_id=done[best].run.tracker.run_id)
    write_report(run.folder / REPORT, run.name, sources, advice)
    run.tracker.log_files(run.folder / REPORT, run.folder / _CHOICE)
    run.tracker.set_tags(**{"mlflow.note.content": advice.markdown()})
    for option in choice.frontier:
        run.tracker.log_metrics({"accuracy_by_tokens": option.accuracy}, round(option.tokens), "frontier/")
    run.finish(
        {
            "best": best,
            "recommendation": str(advice),
            "evaluations": {role: each.summary | {"label": each.name} for role, each in runs.items()},
            "parts": [run.place_of(each.run.folder) for each in done.values()],
            "training_problems": choice.problems,
            "estimated_tokens": plan.estimated_tokens,
            "sampled_tokens": tokens,
        }
    )


def _recommend(
    plan: Plan, choice: Choice, runs: Mapping[str, Evaluation], pick: str | None, tokens: int
) -> Recommendation:
    """Recommends the pick, unless a baseline within the limits is significantly better on the test side."""
    limits, notes = plan.settings.choose, list(choice.notes)
    rivals = [
        each
        for each in runs.values()
        if pick and limits.admit(each) and difference(each, runs[pick]).verdict == "better"
    ]
    chosen = max(rivals, key=lambda each: each.accuracy, default=runs[pick] if pick else None)
    found = recommend({each.name: each for each in runs.values()}, limits, chosen.name if chosen else None)
    sentences = list(found.sentences)
    if choice.picks and found.best not in (None, choice.picks[0].label):
        why = "was significantly less accurate" if rivals else "went over the limit"
        sentences.append(f"The training side's pick was another, which {why} on the test side.")
    notes.append(f"The figures above the table are from the test side. Tuning sampled {tokens:,} tokens.")
    return replace(found, sentences=sentences, table=choice.table(limits), notes=notes)


def _save_best(run: Run, settings: Settings) -> None:
    tags = {key: value for key, value in settings.tags.items() if key != "schedule"}
    own = replace(settings, output=None, run_name=None, tags=tags, decided="Task and prompt: as tune chose them.")
    with atomic_write(run.folder / BEST) as scratch:
        scratch.write_text(to_yaml(versioned(asdict(own))), encoding="utf-8")
    run.tracker.log_files(run.folder / BEST)
