"""What a reader must know to trust an accuracy, in sentences that go wherever it is shown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from branchwise.engine.evaluation.comparison import Evaluation


def caveats(runs: Sequence[Evaluation], names: Sequence[str]) -> list[str]:
    """Returns each sentence once, with the names of its runs unless it holds for them all."""
    about: dict[str, list[str]] = {}
    for run, name in zip(runs, names, strict=True):
        for sentence in of_summary(run.summary):
            about.setdefault(sentence, []).append(name)
    found = [
        text if len(own) == len(runs) else f"{'; '.join(dict.fromkeys(own))}: {text}" for text, own in about.items()
    ]
    if not any(run.against_constant == "better" for run in runs):
        found.append(not_better(max(runs, key=lambda run: run.expected_accuracy)))
    return found


def not_better(run: Evaluation) -> str:
    constant = (
        f"a constant answer: always giving the commonest gold answer scores {run.summary['constant_accuracy']:.1%}"
    )
    if run.against_constant == "doubtful":
        return f"{run.expected_accuracy:.1%} is within noise of {constant}. More problems would settle it."
    return f"{run.expected_accuracy:.1%} is no better than {constant}."


def of_summary(summary: Mapping[str, Any]) -> Iterator[str]:
    problems, seen = summary["problems"], summary["problems_seen_in_training"]
    if left_out := summary["left_out_problems"]:
        yield f"Left out {left_out} of {problems + left_out} problems, which a verifier was trained on."
    if seen:
        yield f"The verifier was trained on {seen} of these problems, which flatters it."
    elif seen is None:
        yield "The served verifier is not found here, so any problems that it was trained on are counted."
    if partly := summary["partly_scored_problems"]:
        yield f"In {partly} problems, some steps lay beyond the verifier's context and have no score."
    if cut_short := summary.get("cut_short_problems"):
        yield f"{cut_short} searches reached the server's deadline. Lower concurrency or budget."
