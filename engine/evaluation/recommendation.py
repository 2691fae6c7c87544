"""Says which of some evaluations to use, in the same words for the terminal, the report and MLflow."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from branchwise.engine.evaluation.caveats import not_better
from branchwise.engine.evaluation.comparison import FLOPS, Evaluation, difference, unit_of
from branchwise.engine.evaluation.decision import Limits, most_accurate

_WIDTH = 110


@dataclass(frozen=True)
class Recommendation:
    best: str | None  # the name of the run to use
    sentences: Sequence[str]  # the first is the verdict
    table: Sequence[Sequence[str]] = ()  # of what it was chosen from, with a header
    notes: Sequence[str] = ()  # that follow the table

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.table]
        parts = _wrapped(self.sentences), rows, _wrapped(self.notes)
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def markdown(self) -> str:
        """Returns it as a code block, in which a model's name cannot become a link or an image."""
        return textwrap.indent(str(self), "    ")


def recommend(runs: Mapping[str, Evaluation], limits: Limits, chosen: str | None = None) -> Recommendation:
    """`runs` are on the same problems, by the names to show. With none `chosen`, the most accurate one is."""
    if chosen is None and (index := most_accurate(list(runs.values()), limits)) is not None:
        chosen = list(runs)[index]
    if chosen is None:
        measured = (f"{name}: {_figures(run, runs, limits)}." for name, run in runs.items())
        return Recommendation(None, [f"Nothing fits the limit of {limits}.", *measured])
    run, within = runs[chosen], f"The limit is {limits}." if str(limits) else "No limit on the cost was set."
    found = f"It gets {_figures(run, runs, limits)}."
    if run.against_constant != "better":
        verdict = "Nothing is shown to beat the constant answer, so nothing is recommended."
        return Recommendation(None, [verdict, within, f"The best is {chosen}. {found}", not_better(run)])
    constant = f"Always giving the commonest gold answer gets {run.summary['constant_accuracy']:.1%}."
    return Recommendation(chosen, [f"Use {chosen}.", within, found, *_against_others(chosen, runs), constant])


def _figures(run: Evaluation, runs: Mapping[str, Evaluation], limits: Limits) -> str:
    name = "cross_validated_accuracy" if "cross_validated_accuracy" in run.summary else "accuracy"
    interval = f"95% interval {run.summary[f'{name}_low']:.1%} to {run.summary[f'{name}_high']:.1%}"
    latency = f", with a p90 latency of {run.latency:.3g} s" if limits.max_latency and run.latency else ""
    right = f"{run.expected_accuracy:.1%} of {len(run.correct)} problems right ({interval})"
    return f"{right}, for {_cost(run, runs)}{latency}"


def _against_others(chosen: str, runs: Mapping[str, Evaluation]) -> Iterator[str]:
    for name, other in runs.items():
        if name != chosen:
            found = difference(runs[chosen], other)
            value, low, high = (f"{100 * each:+.1f}" for each in found.gain)
            theirs = f"{other.accuracy:.1%} for {_cost(other, runs)}"
            yield f"Against {name} ({theirs}), that is {value} points ({low} to {high}): {found.verdict}."


def _cost(run: Evaluation, runs: Mapping[str, Evaluation]) -> str:
    tokens = f"{run.summary['generated_tokens'] / len(run.correct):,.0f} tokens a problem"
    has_flops = unit_of(list(runs.values())) is FLOPS
    return f"{run.cost(FLOPS) / FLOPS.size:,.1f} GFLOP and {tokens}" if has_flops else tokens


def _wrapped(sentences: Sequence[str]) -> list[str]:
    return [line for each in sentences for line in textwrap.wrap(each, _WIDTH, break_on_hyphens=False)]
