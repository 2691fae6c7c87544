"""Loads what the settings name. The last generator and verifier stay loaded, so checks and stages share them."""

import atexit
import gc
import logging
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from branchwise.engine.engine import Engine
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.prm.card import Card
from branchwise.engine.prm.loading import load_verifier
from branchwise.engine.runtime.checkpoint import is_quantized
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.runtime.loading import ModelConfig, load_generator
from branchwise.engine.search.verifier import Confidence, Verifier
from branchwise.engine.serving.config import Launch
from branchwise.engine.serving.remote import VerifierWorkers
from branchwise.flows import hosting
from branchwise.flows.settings import Settings, VerifierSettings

if TYPE_CHECKING:
    from branchwise.flows.registry import Version

log = logging.getLogger(__name__)

atexit.register(gc.unfreeze)  # or native libraries report what is frozen as leaked


@dataclass(frozen=True)
class Stored:
    """A verifier, with any alias resolved, so that one run uses one version."""

    source: str  # a folder or a Hugging Face id
    card: Card | None
    version: "Version | None"

    @classmethod
    def at(cls, uri: str) -> "Stored":
        if not uri.startswith("models:"):
            source = str(Path(uri).expanduser()) if uri.startswith("~") else uri
            return cls(source, Card.find(Path(source)), None)
        from branchwise.flows.registry import resolve  # `solve` runs without MLflow unless it is asked for

        version = resolve(uri)
        folder = version.folder()
        return cls(str(folder), Card.find(folder), version)

    @property
    def uri(self) -> str:
        return self.version.uri if self.version else self.source

    @property
    def identity(self) -> str:
        return self.card.id if self.card else self.uri

    @property
    def trained_on(self) -> frozenset[str]:
        return frozenset(self.card.trained_on if self.card else ())

    @property
    def separate(self) -> bool:
        """Whether it is a model of its own, and not a head on the generator."""
        return not (self.card and self.card.kind == "head")

    @property
    def quantized(self) -> bool:
        return self.separate and is_quantized(self.source)


@lru_cache(maxsize=1)
def _generator(model: ModelConfig, kv: KVConfig, ranks: int) -> Generator:
    gc.unfreeze()
    generator = load_generator(model, kv, ranks)
    # The libraries have made a million objects by now. Walking them again would stall a search at each full collection.
    gc.collect()
    gc.freeze()
    return generator


def load_engine(settings: Settings) -> Engine:
    return Engine(_generator(settings.model, settings.kv, settings.tensor_parallel), settings.prompt)


def locate_verifier(settings: Settings) -> Stored | None:
    if not settings.verifier.stored:
        return None
    return Stored.at(settings.verifier.uri or f"models:/{settings.registered_name}@champion")


def open_verifier(settings: Settings, stored: Stored | None) -> Verifier | None:
    if stored is None:
        return Confidence() if settings.verifier.kind == "confidence" else None
    if settings.verifier.workers and stored.separate:
        return _workers(replace(settings.verifier, uri=stored.source), stored.identity)
    return open_stored(stored, settings.verifier)


def launch(config: dict[str, Any], processes: int) -> Launch:
    """Of workers, for as many `processes` as share this machine's cores."""
    threads = max(1, torch.get_num_threads() // processes)
    return Launch(hosting.WORKER, config, threads, str(Path.cwd()), config["verifier"]["socket"])


def warn_of_other_steps(settings: Settings, stored: Stored | None) -> None:
    if (
        stored
        and (card := stored.card)
        and card.kind == "head"
        and card.step_separator != settings.prompt.step_separator
    ):
        log.warning("This head was trained on steps that end in %r, under another prompt.", card.step_separator)


def open_stored(stored: Stored, options: VerifierSettings) -> Verifier:
    return _verifier(stored.source, stored.identity, options)


@lru_cache(maxsize=1)
def _verifier(source: str, identity: str, options: VerifierSettings) -> Verifier:
    return load_verifier(source, options, None if options.kind == "confidence" else options.kind)


@lru_cache(maxsize=1)
def _workers(options: VerifierSettings, identity: str) -> Verifier:
    assert options.workers
    return VerifierWorkers(options.workers, launch({"verifier": asdict(options)}, options.workers + 1))


def unload() -> None:
    """Leaves the memory to other processes."""
    _generator.cache_clear()
    _verifier.cache_clear()
    _workers.cache_clear()
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
