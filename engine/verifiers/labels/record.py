"""Reads the feedback in a gateway's record, and settles what it says of each solution."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from branchwise.engine.data.readers import Row, make_row
from branchwise.engine.errors import InputError
from branchwise.engine.files import short_digest

NodePath = tuple[int, ...]

_FILES = "feedback-[0-9]*.jsonl"
_PLACEHOLDER = re.compile(r"(?i)[\W_]*(?:n[./]?a|nan|null|nil|none|undefined|unknown|tbd)?[\W_]*")


def is_record(path: Path) -> bool:
    return path.is_dir() or bool(re.fullmatch(r"feedback-\d{19}\.jsonl", path.name) and path.exists())


def is_placeholder(answer: str) -> bool:
    """Says whether the text is what people and programs write when they have no answer."""
    return answer.isascii() and len(answer) < 40 and bool(_PLACEHOLDER.fullmatch(answer))


def newest_feedback(record: Path) -> dict[str, Any]:
    """Returns the last row of feedback. It has the served `task` and `prompt`, unless an earlier release wrote it.

    If any request had tools, the prompt takes conversations, so that a head reads each one as it was served.
    """
    newest = next((tree for _, _, tree in _newest_first(record)), {})
    if "prompt" in newest and any(tree.get("calls") for _, _, tree in _newest_first(record)):
        newest["prompt"]["calls"] = True
    return newest


def feedback_trees(record: Path) -> Iterator[Row]:
    """Yields each tree once, newest first, with the verdicts of all the feedback that stands.

    Feedback falls if later feedback is on the same choice, or contradicts it on any solution to the same question.
    """
    choices, settled = set[tuple[str, int]](), dict[str, bool]()
    verdicts: dict[tuple[str, int], dict[NodePath, bool]] = {}
    for _, choice, tree in _newest_first(record):
        texts = {tuple(node["path"]): node["text"] for node in tree["nodes"]}
        given = {tuple(node["path"]): node["correct"] for node in tree["nodes"] if node.get("correct") is not None}
        own = verdicts.setdefault(_tree_key(tree), {})
        answer = None if tree.get("calls") else tree["feedback"].get("answer")  # where [] means no call
        if choice in choices or (answer is not None and is_placeholder(answer) and not any(given.values())):
            continue
        choices.add(choice)
        said = {_solution_key(tree["question"], texts, end): correct for end, correct in given.items()}
        if all(settled.get(key, correct) == correct for key, correct in said.items()):
            settled |= said
            own |= given
    if not verdicts:
        raise InputError(f"{record} has no feedback in it. Give a label file, or send POST /v1/feedback.")
    for where, _, tree in _newest_first(record):  # again, so that only one tree is held at a time
        if known := verdicts.pop(_tree_key(tree), None):
            nodes = [node | {"correct": known.get(tuple(node["path"]))} for node in tree["nodes"]]
            yield make_row(where, tree | {"nodes": nodes})


def _newest_first(record: Path) -> Iterator[tuple[str, tuple[str, int], dict[str, Any]]]:
    """Yields each line's place, choice and tree. A gateway may be writing and rotating the files."""
    for path in sorted(record.rglob(_FILES) if record.is_dir() else [record], key=lambda path: path.name, reverse=True):
        with suppress(FileNotFoundError):
            *lines, _unfinished = path.read_bytes().split(b"\n")
            for number, line in reversed(list(enumerate(lines, 1))):
                try:
                    tree = json.loads(line)
                    choice, _, _ = (tree["id"], tree["feedback"]["index"]), tree["question"], tree["nodes"]
                except (ValueError, KeyError, TypeError):
                    raise InputError(f"Line {number} of {path} is not a gateway's feedback. Remove it.") from None
                yield f"{path}, line {number}", choice, tree


def _tree_key(tree: dict[str, Any]) -> tuple[str, int]:
    return tree["id"], tree.get("first_index", 0)


def _solution_key(question: str, texts: dict[NodePath, str], end: NodePath) -> str:
    solution = "".join(texts[end[:depth]] for depth in range(1, len(end) + 1))
    return short_digest(json.dumps([question.strip(), solution.strip()]).encode())
