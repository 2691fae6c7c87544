"""Prints what `compare` finds."""

from collections.abc import Sequence

from branchwise.engine.evaluation.comparison import Difference, Evaluation, cost_of, curves, labels, unit_of
from branchwise.engine.evaluation.decision import Limits
from branchwise.flows.cli.decision import latency_cell, print_decision
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.cli.results import print_results
from branchwise.flows.compare import compare
from branchwise.flows.process.console import plain, print_table

_MOST_IDS = 20


def main(invocation: Invocation) -> None:
    given = invocation.arguments
    limits = Limits(given.max_gflop, given.max_latency, given.max_tokens)
    found = compare(given.runs, given.report, limits)
    runs, differences = found.runs, found.differences
    if differences:
        _print(runs, differences)
    else:
        print_results(runs, labels(runs))
    if str(limits):
        print_decision(runs, limits)


def _print(runs: Sequence[Evaluation], differences: Sequence[Difference]) -> None:
    baseline, *others = runs
    unit = unit_of(runs)
    print_results(runs, labels(runs), {"budget": [run.scale for run in runs]})
    print()
    first, *rest = ([run.name, f"{run.accuracy:.1%}", f"{run.cost(unit) / unit.size:.1f}"] for run in runs)
    rows = [[*first, "baseline", "", "", latency_cell(baseline)]]
    for run, cells, found in zip(others, rest, differences, strict=True):
        gain = f"{found.gain.value:+.1%} ({found.gain.low:+.1%} to {found.gain.high:+.1%})"
        rows.append([*cells, gain, f"{found.p_value:.2g}", found.verdict, latency_cell(run)])
    print_table(["run", "accuracy", f"{unit.name}/problem", "difference (95%)", "p", "verdict", "p90"], rows)

    print(f"\nTo reach the baseline's {baseline.accuracy:.1%}, on these {len(baseline.correct)} problems:")
    for label, curve in curves(runs).items():
        cost, bound = cost_of(baseline.accuracy, curve)
        share = f", {cost / baseline.cost(unit):.2f} of the baseline's" if baseline.cost(unit) else ""
        print(plain(f"  {label}: {bound} {cost / unit.size:.1f} {unit.name} a problem{share}"))

    for run, found in zip(others, differences, strict=True):
        print(plain(f"\n{run.name}\n  now right: {_some(found.gained)}\n  now wrong: {_some(found.lost)}"))


def _some(ids: Sequence[str]) -> str:
    more = f", and {len(ids) - _MOST_IDS} more" if len(ids) > _MOST_IDS else ""
    return f"{len(ids)} ({', '.join(ids[:_MOST_IDS])}{more})" if ids else "none"
