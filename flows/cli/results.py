"""Prints finished evaluations: each accuracy beside what it takes to judge it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from branchwise.engine.evaluation.caveats import caveats
from branchwise.engine.evaluation.comparison import Evaluation, labels
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.evaluation.report import Source, paired
from branchwise.flows.cli.decision import latency_cell, print_decision
from branchwise.flows.process.console import plain, print_table

if TYPE_CHECKING:  # `compare` does without Prefect
    from branchwise.flows.runs.run import Run

_MISSES = "unanswered", "unfinished", "failed"
_HEADER = "strategy", "problems", "accuracy", "95% interval", "constant", *_MISSES, "tokens/problem", "TFLOP", "seconds"


def print_results(
    runs: Sequence[Evaluation], names: Sequence[str], more: Mapping[str, Sequence[str]] | None = None
) -> None:
    """`more` has further columns, by their titles."""
    more = more or {}
    rows = zip(names, runs, *more.values(), strict=True)
    print_table([*_HEADER, *more], [[name, *_cells(run.summary), *rest] for name, run, *rest in rows])
    for sentence in caveats(runs, names):
        print(plain(sentence))


def print_evaluation(run: "Run") -> None:
    print_results([Evaluation.read(run.folder, run.name)], [run.summary["strategy"]])


def print_sweep(run: "Run", limits: Limits) -> None:
    parts = read_parts(run)
    more = {"budget": [part.scale for part in parts], "seed": [str(part.summary["seed"]) for part in parts]}
    print_results(parts, labels(parts), more | {"p90": list(map(latency_cell, parts))})
    if len({part.summary["data_digest"] for part in parts}) == 1:
        print_decision(parts, limits)
    elif str(limits):
        print("\nThese runs are on different problems, so none is called the best.")


def print_cascade(run: "Run") -> None:
    whole = Evaluation.read(run.folder, run.name)
    summary, answered = whole.summary, whole.summary["answered_by"]
    names = [*(f"{name} alone" for name in answered), summary["strategy"]]
    print_results([*read_parts(run), whole], names, {"answers in the cascade": [*map(str, answered.values()), ""]})
    if "cross_validated_accuracy" in summary:
        print(f"\nThe threshold {summary['suggested_threshold']!r} was chosen on these problems.", end=" ")
        print(f"Cross-validated accuracy: {_estimate(summary, 'cross_validated_accuracy', '.1%')}.")
        if whole.against_constant == "better":
            pairs = zip(answered, summary["thresholds"], strict=False)
            print(plain(f"To use it, set {' '.join(f'cascade.stages.{name}.threshold={x!r}' for name, x in pairs)}"))
        else:
            print("It is not recommended, since it is not shown to beat the constant answer.")


def print_pipeline(run: "Run") -> None:
    rows = run.summary["evaluations"].values()
    gains = [_estimate(row, "gain", "+.1%") if "gain" in row else "" for row in rows]
    print_results(read_parts(run), [row["strategy"] for row in rows], {"over majority (95%)": gains})
    if refusal := run.summary.get("deploy_refused"):
        print(plain(f"\nThe release was refused, so it has no row. {refusal}"))


def read_parts(run: "Run") -> list[Evaluation]:
    folders = [run.folder / part for part in run.summary["parts"]]
    return [source.evaluation for source in paired([Source.read(folder, str(folder)) for folder in folders])]


def _cells(summary: Mapping[str, Any]) -> list[str]:
    return [
        str(summary["problems"]),
        f"{summary['accuracy']:.1%}",
        f"{summary['accuracy_low']:.1%} to {summary['accuracy_high']:.1%}",
        f"{summary['constant_accuracy']:.1%}",
        *(str(summary[f"{kind}_problems"]) for kind in _MISSES),
        f"{summary['generated_tokens'] / summary['problems']:.0f}",
        "-" if summary["flops"] is None else f"{summary['flops'] / 1e12:.1f}",
        f"{summary['seconds']:.0f}",
    ]


def _estimate(figures: Mapping[str, Any], name: str, form: str) -> str:
    return f"{figures[name]:{form}} ({figures[f'{name}_low']:{form}} to {figures[f'{name}_high']:{form}})"
