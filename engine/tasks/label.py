"""Classification: the answer is one of a fixed set of labels."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.marks import marks, reply_of
from branchwise.engine.tasks.prose import first_clause
from branchwise.engine.tasks.task import Cue, Task

MAX_LABELS = 1000

# A word keeps the signs that tell labels apart, as in -1, A-, C++ and C#.
_WORD = re.compile(
    r"(?:(?<!\w)-(?=\d))?[^\W_]+(?:\.\d+)?(?:[+#]+|-(?![\w-]))?|[^\x00-\x7f\w\s\u2010-\u205e\u3000-\u303f]"
)
_NEGATIONS = frozenset({"not", "no", "non", "never", "neither", "nor", "t"})  # the last is the end of "isn't"


@dataclass(frozen=True)
class Label(Task):
    """Labels are compared without their case and punctuation, so `Billing issue` is `billing_issue`."""

    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 2 <= len(self.labels) <= MAX_LABELS:
            raise InputError(f"task=label takes from 2 to {MAX_LABELS} labels. Set task.labels=[A,B] or data.path.")
        for label in self.labels:
            if (twin := self.named(label)) != label:
                raise InputError(f"The labels {label!r:.60} and {twin!r:.60} cannot be told apart. Rename one.")

    def named(self, text: str) -> str | None:
        """Returns the label that the whole text spells."""
        return self._by_words.get(label_words(text))

    def cue(self, response: str) -> Cue | None:
        return None if self._stated(reply_of(response)) else Cue(choices=self.labels)

    def extract(self, response: str) -> str | None:
        """Takes the label that the reply states, else the only one that it mentions."""
        reply = reply_of(response)
        return self._stated(reply) or self._mentioned(reply)

    def is_correct(self, problem: Problem, response: str) -> bool:
        return (answer := self.extract(response)) is not None and answer in map(self.named, problem.answers)

    @cached_property
    def _by_words(self) -> dict[tuple[str, ...], str]:
        return {label_words(label): label for label in self.labels}

    def _stated(self, reply: str) -> str | None:
        """Finds a label that is announced, or that stands alone on the first or last line, maybe after a colon."""
        for mark in sorted(marks(reply), key=lambda mark: -len(mark.before)):
            line = mark.text.strip().partition("\n")[0]
            if label := self.named(line) or self.named(first_clause(line)):  # even one that reads as a remark: "valid"
                return label
            if mark.kind != "aside":
                return self._mentioned(line)
        lines = reply.strip().splitlines() or [""]
        alone = [self.named(line) or self.named(line.rpartition(":")[2]) for line in lines]
        return (alone[0] or alone[-1]) if len(set(alone) - {None}) == 1 else None

    def _mentioned(self, text: str) -> str | None:
        """A label inside a longer one is no mention, and one that follows a negation leaves the text unclear."""
        words, found, at = label_words(text), set(), 0
        lengths = sorted({len(key) for key in self._by_words if key}, reverse=True)
        while at < len(words):
            length = next((length for length in lengths if words[at : at + length] in self._by_words), 0)
            if length:
                if _NEGATIONS.intersection(words[max(0, at - 3) : at]):
                    return None
                found.add(self._by_words[words[at : at + length]])
            at += length or 1
        return found.pop() if len(found) == 1 else None


def instruction(labels: Sequence[str]) -> str:
    """Returns what a prompt says after each text."""
    listed = "".join(f"\n- {label}" for label in labels)
    return f"Which of these labels fits the text above best?{listed}"


def label_words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())) or (text.strip(),)
