"""One problem's tree as `explorer.js` shows it: with its chosen path and its pages, and cut to size."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from branchwise.engine.evaluation.report.text import visible
from branchwise.engine.models.tokenizer import CLOSE_THOUGHT
from branchwise.engine.search.node import Stop
from branchwise.engine.tasks.math import is_correct

Row = Mapping[str, Any]
NodePath = tuple[int, ...]


def view(prediction: Row, nodes: Sequence[Row], page_size: int | None, most: int) -> dict[str, Any]:
    """Builds the explorer's view. It keeps up to `most` steps, but its figures count them all."""
    steps = {tuple(node["path"]): node for node in nodes}
    chosen = _chosen(prediction, steps)
    ends = _ends(prediction["prompt_tokens"], steps)
    parents = {path[:-1] for path in steps}
    leaves = [path for path in steps if path not in parents]
    through = Counter(leaf[:depth] for leaf in leaves for depth in range(len(leaf) + 1))
    kept = foremost(steps, chosen, most)
    places = {path: place for place, path in enumerate([(), *kept])}
    cut = Counter(path[:-1] for path in steps if path not in places)

    def shape(path: NodePath) -> dict[str, Any]:
        found = {"chosen": path == chosen[: len(path)], "end": ends[path], "paths": through[path], "cut": cut[path]}
        if path and Stop(steps[path]["stop"]).finished:
            found["correct"] = _correct(prediction["answer"], steps, path)
        return found | ({"thought": True} if path in thoughts else {})

    thoughts = _thoughts(steps) if "reasoning" in prediction else set()
    root = {"parent": None, "tokens": prediction["prompt_tokens"], **shape(())}
    return {
        **{key: _text(prediction[key]) for key in ("id", "question", "answer", "predicted", "error")},
        **{key: prediction[key] for key in ("correct", "finished", "generated_tokens")},
        **({key: _text(prediction[key]) for key in ("reasoning", "response")} if "reasoning" in prediction else {}),
        "steps": len(steps),
        "pruned": sum(node["pruned"] for node in nodes),
        "pages": _pages(ends, leaves, page_size) if page_size and leaves else None,
        "nodes": [root, *({"parent": places[path[:-1]], **_step(steps[path]), **shape(path)} for path in kept)],
    }


def foremost(paths: Iterable[NodePath], chosen: NodePath, most: int) -> list[NodePath]:
    """Returns up to `most` paths, sorted: the chosen path's, then the shallowest, so that none lacks its parent."""
    return sorted(sorted(paths, key=lambda path: (path != chosen[: len(path)], len(path), path))[:most])


def _correct(answer: str, steps: Mapping[NodePath, Row], end: NodePath) -> bool:
    """A tree holds its verdicts, unless an earlier release graded it as mathematics."""
    if "correct" in steps[end]:
        return bool(steps[end]["correct"])
    return is_correct(answer, "".join(steps[end[:depth]]["text"] for depth in range(1, len(end) + 1)))


def _text(value: str | None) -> str | None:
    return None if value is None else visible(value)


def _step(node: Row) -> dict[str, Any]:
    score = None if node["score"] is None else round(node["score"], 4)
    texts = {"text": visible(node["text"]), **({"cue": visible(node["cue"])} if node.get("cue") else {})}
    return {**texts, "score": score, **{key: node[key] for key in ("tokens", "stop", "pruned")}}


def _thoughts(steps: Mapping[NodePath, Row]) -> set[NodePath]:
    """Returns the steps that begin inside a thought, in a search whose solutions start with one."""
    found: set[NodePath] = set()
    for path in steps:
        if len(path) == 1 or (path[:-1] in found and CLOSE_THOUGHT not in steps[path[:-1]]["text"]):
            found.add(path)
    return found


def _chosen(prediction: Row, steps: Mapping[NodePath, Row]) -> NodePath:
    if "chosen" in prediction:
        return tuple(prediction["chosen"] or ())
    texts: dict[NodePath, str] = {(): ""}  # earlier releases kept only the response
    for path, node in steps.items():
        texts[path] = texts[path[:-1]] + node["text"]
        if (texts[path].strip(), node["stop"]) == (prediction["response"], prediction["stop"]) and not node["pruned"]:
            return path
    return ()


def _ends(prompt_tokens: int, steps: Mapping[NodePath, Row]) -> dict[NodePath, int]:
    """Returns the number of tokens with KV at the end of each node. A solution's last token is never fed."""
    ends: dict[NodePath, int] = {(): prompt_tokens}
    for path, node in steps.items():
        ends[path] = ends[path[:-1]] + node["tokens"] - Stop(node["stop"]).terminal
    return ends


def _pages(ends: Mapping[NodePath, int], leaves: Sequence[NodePath], size: int) -> dict[str, int]:
    """Counts the pages to hold all paths at once. Full pages are shared; each path copies a partly filled one."""
    full = sum(end // size - (ends[path[:-1]] // size if path else 0) for path, end in ends.items())
    return {
        "shared": full + sum(ends[leaf] % size > 0 for leaf in leaves),
        "unshared": sum(math.ceil(ends[leaf] / size) for leaf in leaves),
    }
