"""From settings to what an evaluation runs on, with all that tells it from any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from branchwise.engine.concurrency import map_locally
from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.solver import Solver, predict_remotely
from branchwise.engine.evaluation.summary import Description
from branchwise.engine.files import short_digest
from branchwise.engine.marks import decisive
from branchwise.engine.problem import Problem
from branchwise.engine.search.decision import name_of, target_of
from branchwise.engine.serving.client import Client
from branchwise.flows.config.checks import advice
from branchwise.flows.config.reference import VerifierRef, locate
from branchwise.flows.config.settings import SearchSettings, Settings
from branchwise.flows.config.verifier import VerifierKind
from branchwise.flows.resources.inputs import plugin_digest
from branchwise.flows.resources.models import load_engine, make_room_for
from branchwise.flows.resources.replicas import load_pool, submit_to_pool
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier, trained_factors, verifier_digest
from branchwise.flows.tracking.tracker import flatten

_SENT = ("search.", "task.", "grader.", "sampling.temperature", "sampling.top_p")  # a gateway decides the rest


@dataclass(frozen=True)
class Subject:
    solver: Solver
    model: str
    description: Description
    contents: dict[str, str | None]  # digests of what the config only points to
    warnings: Sequence[str] = ()
    stored: VerifierRef | None = None
    client: Client | None = None


def open_subject(settings: Settings, problems: Sequence[Problem]) -> Subject:
    """Raises whatever the settings would make a search raise. The quickest checks come first."""
    return _served(Client(settings.url), settings) if settings.url else _own(settings, problems)


def trained_on(settings: Settings) -> frozenset[str]:
    """Returns the families that the stored verifiers were trained on, without loading any."""
    stored = locate_verifier(settings), *trained_factors(settings)
    return frozenset[str]().union(*(each.trained_on for each in stored if each))


def _own(settings: Settings, problems: Sequence[Problem]) -> Subject:
    if stored := locate_verifier(settings):
        settings = settings.with_verifier(uri=stored.uri)
    factors = trained_factors(settings)
    if settings.verifier.runs_tests:
        _require_public(settings, problems)
    if settings.pooled:
        predict_all, facts = submit_to_pool("evaluate", settings, problems, stored), load_pool(settings).facts
        solver = Solver(
            predict_all,
            settings.active_task,
            facts["name"],
            facts["page_size"],
            facts["kv_heads"],
            trained_on(settings),
        )
    else:
        make_room_for(settings)
        strategy, engine = settings.strategy(open_verifier(settings, stored)), load_engine(settings)
        engine.check((problem.question for problem in problems), strategy)
        solver, facts = Solver.local(engine, strategy, settings.concurrency), vars(engine.generator)
    contents = {"generator_fingerprint": facts["fingerprint"], "verifier_id": stored.identity if stored else None}
    contents |= {"generator_identity": facts["identity"], "verifier_digest": verifier_digest(settings, stored)}
    contents["plugins"] = plugin_digest(settings, "search", "grader")
    if factors:
        contents["factor_ids"] = ", ".join(factor.identity for factor in factors)
    setup, uri = _setup(settings) | contents, stored.uri if stored else None
    description = Description(_label(settings, stored), uri, setup, settings.budget, settings.seed)
    return Subject(solver, settings.model_name, description, contents, _warnings(settings), stored)


def _served(client: Client, settings: Settings) -> Subject:
    """A request names a strategy, and cannot change its settings."""
    card, name, sampling = client.card, settings.search_name, settings.sampling
    if name not in card["strategies"]:
        raise InputError(f"{client.url} does not offer search={name}. Choose from {', '.join(card['strategies'])}.")
    for key, value in card["strategies"][name].items():
        if settings.search.get(key, value) != value:
            raise InputError(f"{client.url} runs {name} with search.{key}={value}. Set that, or deploy yours.")
    served, own = name_of({"_target_": card["task"] or target_of("math")}), name_of(settings.task)
    if served not in ("auto", own) and own != "calls":  # any gateway votes by calls, given tools
        raise InputError(f"{client.url} votes by the task {served}. Set the same task here, or deploy yours.")
    fields: dict[str, Any] = {"strategy": name, "budget": settings.budget, "seed": settings.seed}
    search = partial(
        client.search, calls=own == "calls", **fields, temperature=sampling.temperature, top_p=sampling.top_p
    )
    predict_all = partial(map_locally, partial(predict_remotely, search, settings.active_task), settings.concurrency)
    contents = {"generator_fingerprint": card["fingerprint"], "verifier_id": card["verifier"]}
    contents |= {"release": card["release"], "plugins": plugin_digest(settings, "grader")}
    setup = {key: value for key, value in _setup(settings).items() if key.startswith(_SENT)}
    setup |= contents | {"served.url": client.url, "served.verifier": card["verifier"]}
    description = Description(f"{name}, served", card["verifier"], setup, settings.budget, settings.seed)
    known = _served_training(card, settings)
    solver = Solver(predict_all, settings.active_task, card["id"], card["page_size"], card["kv_heads_per_rank"], known)
    return Subject(solver, card["id"], description, contents, advice(settings), client=client)


def _served_training(served: Mapping[str, Any], settings: Settings) -> frozenset[str] | None:
    """Looks a gateway's verifier up here. The gateway does not say what it learned from, since clients wrote some."""
    if served["verifier"] in get_args(VerifierKind):  # it names a trained one by its URI
        return frozenset()
    try:
        found = locate(served["verifier"], settings.model)
    except InputError:
        return None
    other_model = not found.separate and found.card and found.card.generator_fingerprint != served["fingerprint"]
    return found.trained_on if found.card and not other_model else None


def _require_public(settings: Settings, problems: Sequence[Problem]) -> None:
    if lacking := next((problem for problem in problems if problem.public is None), None):
        raise InputError(
            f"verifier=tests needs public tests, and problem {lacking.id} of {settings.data.name} has none. "
            "Set task=code, and raise task.public_tests or add a column public_tests."
        )


def _warnings(settings: Settings) -> list[str]:
    warnings = advice(settings)
    if getattr(settings.algorithm, "needs_verifier", False) and settings.budget < 2 * settings.prompt.max_step_tokens:
        warnings.append(
            "The budget is under twice prompt.max_step_tokens, so this search has few steps to choose from."
        )
    return warnings


def _setup(settings: Settings) -> dict[str, str | None]:
    """Returns the settings that tell a run from those that it is compared with. Long values are cut and digested."""
    sections = decisive(settings, SearchSettings)
    sections["voting"] = {"rule": sections.pop("vote"), "aggregation": sections.pop("aggregation")}
    del sections["budget"], sections["seed"], sections["cascade"]  # a curve runs over the first two
    # These two go without saying, as in the summaries that are stored.
    if name_of(settings.task) == "math":
        del sections["task"]
    if not settings.verifier.kv.pages:
        del sections["verifier"]["kv"]["page_size"]
    return {
        key: value if len(value) <= 60 else f"...{value[-30:]} [{short_digest(value.encode())[:6]}]"
        for key, value in flatten(sections)
    }


def _label(settings: Settings, stored: VerifierRef | None) -> str:
    first, *others = (
        str(each._target_ or each.kind).rpartition(".")[2] for each in (settings.verifier, *settings.verifier.factors)
    )
    kind = " x ".join([stored.card.kind if stored and stored.card else first, *others])
    if settings.search_name == "greedy":
        return "greedy"
    if kind == "none":
        return "majority" if settings.search_name == "best_of_n" else settings.search_name
    return f"{settings.search_name} + {kind}{'-fp8' if stored and stored.quantized else ''}"
