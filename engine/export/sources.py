"""Reads the graded solutions of a run or of a gateway's record, and keeps the test problems out of them."""

import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from branchwise.engine.data.splits import is_held_out
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.export.solutions import Solution, message_of, request_of, tree_solutions
from branchwise.engine.problem import family
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.record import feedback_trees

log = logging.getLogger(__name__)

TREES, PREDICTIONS, LABELS = FILES = "trees.jsonl", "predictions.jsonl", "labels.jsonl"

_FORMAT_VERSION = 1
_TRAIN = "Evaluate with data.split=train, and export that run."


@dataclass(frozen=True)
class Part:
    """A run, or one of the runs that it is made of."""

    folder: Path
    config: Mapping[str, Any]

    @property
    def is_labelling(self) -> bool:
        return not (self.folder / TREES).exists()

    @property
    def split(self) -> str | None:
        given: str | None = self.config["data"]["split"]
        return given or ("train" if self.is_labelling else None)

    @property
    def has_training_set(self) -> bool:
        """Whether its data has a training file or split of its own, so that all the rest is for testing."""
        data = self.config["data"]
        return bool(data["train_path"] if data["path"] else data["hub"]["id"] and data["hub"]["train"])

    @property
    def test_fraction(self) -> float:
        """The share of the families that their hash sets aside for testing."""
        return 0.0 if self.has_training_set else float(self.config["data"]["test_fraction"])

    @property
    def why_all_tests(self) -> str | None:
        """Says why every one of its problems is a test problem, if that is so."""
        data, hub = self.config["data"], self.config["data"]["hub"]
        if not data["path"] and hub["id"] and not (hub["train"] or hub["test"].startswith("train")):
            return f"The split {hub['test']} of {hub['id']} is all test problems. Use a data set with a training split."
        if self.split in (None, "test"):
            return f"An evaluation measures on test problems, unless it is told otherwise. {_TRAIN}"
        if self.split == "all" and self.has_training_set:
            return f"Beside a training set, data.split=all means all the test problems. {_TRAIN}"
        return None

    @property
    def why_unusable(self) -> str | None:
        if self.is_labelling and self.config["labels"]["path"]:
            return "Labels from labels.path have no prompts. Export the run or the record that made them."
        if not self.is_labelling and self.config["url"]:
            return "An evaluation through a url does not know the gateway's prompt. Export the gateway's record."
        return self.why_all_tests

    def questions(self) -> Iterator[str]:
        if self.is_labelling:
            return (row.question for row in read_labels(self.folder / LABELS))
        return (row["question"] for row in _lines(self.folder / PREDICTIONS))

    def solutions(self, is_test: Callable[[str], bool]) -> Iterator[Solution]:
        prompt = Prompt.of(self.config["prompt"])
        if self.is_labelling:
            yield from self._labelled(prompt, is_test)
            return
        for tree, row in zip(_lines(self.folder / TREES), _lines(self.folder / PREDICTIONS), strict=True):
            if not is_test(tree["question"]):
                yield from tree_solutions(tree, prompt, [row["chosen"]])

    def _labelled(self, prompt: Prompt, is_test: Callable[[str], bool]) -> Iterator[Solution]:
        is_code = str((self.config.get("task") or {}).get("_target_")).endswith(".Code")
        for row in read_labels(self.folder / LABELS):
            if row.sampled_text is None and is_code:
                raise InputError(f"An earlier release stored these programs without their indentation. {_TRAIN}")
            is_lucky = row.correct and False in row.labels  # a right answer after a wrong step
            if row.finished and row.correct is not None and not (is_lucky or is_test(row.question)):
                text = row.sampled_text or prompt.step_separator.join(row.steps)
                if message := message_of(prompt, row.question, text, row.cue):
                    score = fmean([value for value in row.targets(soft=True) if value is not None] or [0])
                    yield Solution(request_of(prompt, row.question), message, row.correct, score=score)


def run_solutions(parts: Sequence[Part], tested: Collection[str] = ()) -> Iterator[Solution]:
    """Yields the solutions to problems that no part tests on, and that are in none of the `tested` families."""
    # A cascade's own trees are copies from its stages, which each have their own prompt.
    parts = [part for part in parts if not (part.config.get("cascade") or {}).get("stages") or part.is_labelling]
    if not (parts := [part for part in parts if any((part.folder / name).exists() for name in (TREES, LABELS))]):
        raise InputError("This run has no solutions. If it was interrupted, repeat its command to finish it.")
    families, usable, fraction, left_out = set(tested), [], 0.0, set()
    for part in parts:
        with _reading(part.folder):
            if part.why_all_tests:
                families.update(map(family, part.questions()))
            if not part.why_unusable:
                usable.append(part)
                fraction = max(fraction, part.test_fraction)
    reasons = dict.fromkeys(filter(None, (part.why_unusable for part in parts)))
    if not usable:
        raise InputError(f"Nothing in this run may be exported. {' '.join(reasons)}")
    if reasons:
        log.info("Left out: %d of its %d runs. %s", len(parts) - len(usable), len(parts), " ".join(reasons))

    def is_test(question: str) -> bool:
        if found := (key := family(question)) in families or is_held_out(question, fraction):
            left_out.add(key)
        return found

    for part in usable:
        with _reading(part.folder):
            yield from part.solutions(is_test)
    if left_out or tested:
        log.info("Left out: %d families of test problems.", len(left_out))


def record_solutions(record: Path, tested: Collection[str] = ()) -> Iterator[Solution]:
    """Yields the solutions on which feedback stands, unless a turn of their request is in a `tested` family."""
    without_prompt = 0
    with _reading(record):
        for row in feedback_trees(record):
            tree, request = _current(row.original), dict(row.original.get("request", {}))
            if request.pop("raw", False):  # a prompt of the completions API is no conversation
                continue
            without_prompt += "prompt" not in tree
            prompt = replace(Prompt.of(tree.get("prompt", {}) | request), calls=tree.get("calls"))
            asked = Prompt(calls=prompt.calls).messages(tree["question"], tree.get("history", ()))
            if not any(family(text) in tested for text in (tree["question"], *(turn["content"] for turn in asked))):
                yield from tree_solutions(tree, prompt, tree["choices"][:1])
    if without_prompt:
        log.warning(
            "An earlier release recorded %d searches without its prompt. They have the client's.", without_prompt
        )


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        yield from map(_current, map(json.loads, file))


def _current(row: dict[str, Any]) -> dict[str, Any]:
    if row["format_version"] > _FORMAT_VERSION:
        raise InputError("A later release wrote these solutions. Upgrade Branchwise.")
    return row


@contextmanager
def _reading(place: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The solutions in {place} are damaged: {type(error).__name__}, {first_line(error)}") from None
