"""Keeps the last generator, reward model, judge and pools of workers loaded, so that checks and stages share them."""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

from branchwise.engine.engine import Engine
from branchwise.engine.generators import identify, load_generator
from branchwise.engine.marks import loaded
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.pools import leave_room
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.verifiers.loader import load_verifier
from branchwise.engine.workers.ray.client import leave
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.verifier import VerifierSettings

T = TypeVar("T")
Role = Literal["generator", "reward model", "judge", "batch workers", "verifier workers"]

_cache: dict[Role, tuple[object, Any]] = {}  # the key under which each was loaded, and the thing itself


@atexit.register
def _unfreeze_for_triton() -> None:
    """Triton would report frozen objects as leaked. Otherwise they stay frozen, which spares the exit over a second."""
    if "triton" in sys.modules:
        gc.unfreeze()


def cached(role: Role, key: object, load: Callable[[], T]) -> T:
    """Returns what was last loaded in this role. If that had another key, it is freed before the new one loads."""
    if _is_stale(role, key):
        _free(role)
    if role not in _cache:
        _cache[role] = key, load()
        # The libraries have made a million objects by now. Walking them would stall a search at each full collection.
        gc.collect()
        gc.freeze()
    found: T = _cache[role][1]
    return found


def load_engine(settings: Settings) -> Engine:
    if settings.verifier.workers:
        leave_room()
    arguments = settings.model, settings.kv, settings.layout
    return Engine(cached("generator", _key(settings), lambda: load_generator(*arguments)), settings.prompt)


def load_referenced(stored: VerifierRef, options: VerifierSettings) -> Verifier:
    arguments = stored.source, options, None if options.kind == "confidence" else options.kind
    if not stored.separate:  # a head is a few kilobytes
        return load_verifier(*arguments)
    return cached("reward model", (arguments, stored.digest), lambda: load_verifier(*arguments))


def load_judge(options: VerifierSettings) -> Generator:
    model = options.judge_model
    return cached("judge", (model, options.kv, files_of(model)), lambda: load_generator(model, options.kv))


def files_of(model: ModelConfig) -> str:
    """Tells a loaded model from one whose files have changed. A server, which may be restarting, is not asked."""
    return "" if model.url else identify(model)


def make_room_for(settings: Settings) -> None:
    """Frees a generator that these settings do not use, with its verifiers, before any of theirs loads."""
    if "generator" in _cache and _is_stale("generator", _key(settings)):
        _free("generator", "reward model", "judge")


def unload() -> None:
    """Leaves the memory to other processes."""
    _free(*_cache)
    leave()


def _key(settings: Settings) -> object:
    return loaded(settings), files_of(settings.model)


def _is_stale(role: Role, key: object) -> bool:
    return role in _cache and _cache[role][0] != key


def _free(*roles: Role) -> None:
    if "batch workers" in roles:
        _cache["batch workers"][1].close()
    for role in roles:
        _cache.pop(role, None)
    gc.unfreeze()
    gc.collect()  # a runtime and its requests refer to each other
    torch.cuda.empty_cache()
