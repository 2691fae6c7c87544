"""`compare`: evaluations against the first of them, paired by problem."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import Difference, Evaluation, cost_of, curves, difference, labels, unit_of
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.evaluation.report import paired, write_report
from branchwise.flows.cli.decision import latency_cell, print_decision
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.cli.results import print_results
from branchwise.flows.process.console import plain, print_table
from branchwise.flows.runs.results import find_sources

log = logging.getLogger(__name__)

_MOST_IDS = 20


def main(invocation: Invocation) -> None:
    references, report = invocation.arguments.runs, invocation.arguments.report
    if report and report.suffix.lower() not in (".html", ".htm"):  # a run or a data file may have landed in its place
        raise InputError(f"--report takes the name of the file to write, ending in .html, and not {report}.")
    limits = Limits(invocation.arguments.max_gflop, invocation.arguments.max_latency)
    with tempfile.TemporaryDirectory(prefix="branchwise-") as downloads:
        sources = [each for name in references for each in find_sources(name, Path(downloads), trees=bool(report))]
        sources = paired(sources)
        runs = [source.evaluation for source in sources]
        differences = [difference(run, runs[0]) for run in runs[1:]]
        if not (differences or report or str(limits)):
            raise InputError("There is one evaluation, and nothing to compare it with. Give two or more runs.")
        if report:
            write_report(report.expanduser(), f"Against {labels(runs)[0]}" if differences else runs[0].name, sources)
            log.info("The report is in %s", report)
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
