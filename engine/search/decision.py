"""Decides the task and the prompt, before any work.

What the user set comes first, then what a verifier was trained under, then what the input shows. With none of these,
the prompt is the neutral one, and replies vote on whatever answers they give.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from statistics import median
from typing import Any, NamedTuple

from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import base_task
from branchwise.engine.tasks.label import Label, instruction
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task
from branchwise.engine.tasks.text import Text

Section = Mapping[str, Any]  # of the settings. A task's has its class as `_target_`, and its arguments

_TASKS: dict[str, Callable[..., Task]] = {
    "auto": Auto,
    "math": Math,
    "choice": Choice,
    "label": Label,
    "text": Text,
    "code": Code,
    "calls": Calls,
}
_PRESETS = {"math": "small", "choice": "choice", "label": "label", "code": "code"}  # and chat for any other
_OURS = "branchwise.engine."
_BROUGHT = "labels", "ignore_case", "public_tests"  # all that a card may set of a task, and so never the sandbox
_WORDING = "system", "examples", "instruction", "step_separator"  # of a prompt, which a verifier's scores depend on
_PROMPT_FIELDS = frozenset(each.name for each in fields(Prompt))
_FORMULA = re.compile(r"\\[a-zA-Z(\[]|[\^{]|\$[a-zA-Z]")
_SHORT_WORDS = 5


@dataclass(frozen=True)
class Training:
    """What a verifier was trained under. A public model does not say, nor a card of an early format."""

    task: Section | None = None
    prompt: Section | None = None
    families: Sequence[str] = ()  # of its training problems
    binding: bool = (
        True  # false for a precedent, such as the run that wrote some labels, which settings may depart from
    )

    @property
    def reason(self) -> str:
        return "as the verifier was trained" if self.binding else "as for its labels or the other stages"


class Shown(NamedTuple):
    """The task that an input shows."""

    name: str
    reason: str


class Input:
    """What the problems show, which is asked only where it is needed. This one shows nothing."""

    def task(self) -> Shown | None:
        return None

    def labels(self) -> Sequence[str]:
        return ()

    def problems(self, task: Task) -> Sequence[Problem]:
        return ()


class Decided(NamedTuple):
    section: dict[str, Any]
    reason: str  # a sentence


def decide_task(own: Section, trained: Sequence[Training], shown: Input, has_schema: bool = False) -> Decided:
    """`own` is the user's section, which may have arguments and no `_target_`."""
    known = next((each for each in trained if each.task), None)
    task: dict[str, Any]
    if own.get("_target_") or own.get("labels"):
        task, reason = {"_target_": target_of("label")}, "as set"
    elif has_schema and not shown.task():
        task, reason = {"_target_": target_of("auto")}, "since JSON votes by its value"
    elif known:
        task, reason = _brought(known, shown), known.reason
    elif found := shown.task():
        task, reason = {"_target_": target_of(found.name)}, f"since {found.reason}"
    elif trained:
        task, reason = {"_target_": target_of("math")}, "since the verifier or its labels name no other"
    else:
        task, reason = {"_target_": target_of("auto")}, "since nothing names one"
    task |= {key: value for key, value in own.items() if value is not None or key != "_target_"}
    if name_of(task) == "label" and not task.get("labels"):
        task["labels"] = list((known and known.task and known.task.get("labels")) or shown.labels())
    return Decided(task, f"Task: {name_of(task)}, {reason}.")


def decide_prompt(own: Section, task: Section, trained: Sequence[Training], shown: Input) -> Decided:
    """`own` has the fields that the user has set. Raises if a verifier was trained under another task or prompt."""
    fitting = (each for each in trained if each.binding or (each.task and name_of(each.task) == name_of(task)))
    known = next((each for each in fitting if each.prompt and "system" in each.prompt), None)
    if own.keys() >= {"system", "examples", "step_separator", "max_tokens"}:
        base, reason = asdict(Prompt()), "as set"
    elif known and known.prompt:
        base = asdict(Prompt()) | {key: value for key, value in known.prompt.items() if key in _PROMPT_FIELDS}
        reason = known.reason
    else:
        base, reason = asdict(Prompt.preset(name := _preset(task, shown))), f"{name}, which suits it"
    prompt = base | dict(own)
    if name_of(task) == "label" and prompt["instruction"] is None:
        prompt["instruction"] = instruction(task["labels"])
    if name_of(task) == "text" and prompt["cue"] is None and _preset(task, shown) == "short":
        prompt["cue"] = True
    if name_of(task) == "calls" and prompt["calls"] is None:
        prompt["calls"] = True
    for each in trained:
        if each.binding:
            require_fit(task, prompt, each)
    return Decided(prompt, f"Prompt: {reason}.")


def require_fit(task: Section, prompt: Section, trained: Training) -> None:
    """Refuses a verifier whose scores would mean nothing. A vote on JSON values or on calls may use any."""
    votes_by_value = name_of(task) == "calls" or (name_of(task) == "auto" and prompt.get("json_schema") is not None)
    if trained.task and name_of(trained.task) != "auto" and not votes_by_value:
        if (theirs := name_of(trained.task)).rpartition(".")[2] != (ours := name_of(task)).rpartition(".")[2]:
            raise InputError(
                f"The verifier was trained on the task {theirs}, and the task is {ours}. "
                "Leave out the task, or choose another verifier."
            )
        if set(trained.task.get("labels") or ()) != set(task.get("labels") or ()):
            raise InputError(
                f"The verifier was trained on the labels {trained.task.get('labels')!s:.300}. "
                "Leave out task.labels, or choose another verifier."
            )
    for key in _WORDING:
        if trained.prompt and key in trained.prompt and _plain(trained.prompt[key]) != _plain(prompt[key]):
            raise InputError(
                f"The verifier was trained under another prompt, whose {key} is {trained.prompt[key]!r:.120}. "
                "Use that prompt, which a recent verifier brings along if you set none, or train one under yours."
            )


def target_of(name: str) -> str:
    return f"{_OURS}{name.title()}"


def name_of(task: Section) -> str:
    """Returns the name of one of ours as `task=` takes it, and the class of a user's own."""
    target = str(task["_target_"])
    return next((name for name in _TASKS if target == target_of(name)), target)


def section_of(task: Task) -> dict[str, Any]:
    task = base_task(task)
    name = next((name for name, kind in _TASKS.items() if type(task) is kind), None)
    arguments = asdict(task) if isinstance(task, Label) else {}
    return {"_target_": target_of(name) if name else type(task).__name__, **arguments}


def built_in(task: Section) -> Task:
    options = {key: tuple(x) if isinstance(x, list) else x for key, x in task.items() if key in _BROUGHT}
    return _TASKS[name_of(task)](**options)


def _brought(trained: Training, shown: Input) -> dict[str, Any]:
    """A card comes from outside, so it may name no code. Other tasks refuse a foreign file as they read it."""
    task = {key: value for key, value in (trained.task or {}).items() if key in ("_target_", *_BROUGHT)}
    if (name := name_of(task)) not in _TASKS:
        raise InputError(f"The verifier was trained on a task of your own. Name it too: task._target_={name:.120}")
    found = shown.task()
    is_foreign = found and found.name != name and (name in ("math", "text") or found.name in ("code", "calls"))
    if found and is_foreign and not _was_trained_on(trained, task, shown):
        raise InputError(
            f"The verifier was trained on the task {name}, and these problems are of the task {found.name}, since "
            f"{found.reason}. Train a verifier on them, or set task={name} if that is what they are."
        )
    return task


def _was_trained_on(trained: Training, task: Section, shown: Input) -> bool:
    """Tells the verifier's own file, for which the user once chose a task that it does not show."""
    try:
        problems = shown.problems(built_in(task))
    except InputError:
        return False
    known = set(trained.families)
    return 4 * sum(family(each.question) in known for each in problems) > len(problems)


def _preset(task: Section, shown: Input) -> str:
    """Formulas need more room than arithmetic, and an answer of a few words is best asked for alone."""
    name = name_of(task)
    problems = shown.problems(built_in(task)) if name in ("math", "text") else ()
    if problems and name == "math":
        formulas = sum(bool(_FORMULA.search(f"{each.question} {each.answer}")) for each in problems)
        return "boxed" if 10 * formulas > len(problems) else "small"
    if problems and median(len(each.answer.split()) for each in problems) <= _SHORT_WORDS:
        return "chat" if any(each.answer.startswith(("{", "[")) for each in problems) else "short"
    return _PRESETS.get(name, "chat")


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
