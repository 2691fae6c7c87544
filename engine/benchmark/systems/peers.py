"""What the workloads ask of a system, and which systems take part."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.node import Node

log = logging.getLogger(__name__)


class Decoded(NamedTuple):
    seconds: float
    kv_tokens: int  # slots of KV held at the end


class System(Protocol):
    name: str
    setting: str  # a system may take part once for each of its settings
    weight_bits: int

    def prefill(self, prompt: list[int]) -> None:
        """Computes the prompt that later branches start from."""

    def decode(self, branches: int, tokens: int) -> Decoded:
        """Adds tokens to each of so many new branches."""


class Peer(System, Protocol):
    def regrow(self, levels: Sequence[Sequence[Node]]) -> int:
        """Generates steps of the same lengths from the same prefixes as one search did. Returns the rows computed."""


@contextmanager
def open_peers(
    model: ModelConfig, sampling: Sampling, config: BenchConfig, branches: int, tokens: int
) -> Iterator[list[Peer]]:
    """The peers, with room for so many branches and so many distinct tokens."""
    from branchwise.engine.benchmark.systems.hf import HuggingFace

    names = ("llama.cpp", "transformers") if config.peers is None else dict.fromkeys(config.peers)
    with ExitStack() as stack:
        peers: list[Peer] = []
        if "llama.cpp" in names:
            try:
                peers += stack.enter_context(_llama(model, branches, tokens))
            except InputError as error:
                if config.peers:
                    raise
                log.warning("%s", error)
        if "transformers" in names:
            peers.append(HuggingFace(model, sampling, config))
        yield peers


def _llama(model: ModelConfig, branches: int, tokens: int) -> AbstractContextManager[Sequence[Peer]]:
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        remedy = "`make bench` compiles it, as does `pip install 'branchwise[bench]'`"
        raise InputError(f"llama.cpp cannot take part: it is not installed. {remedy}.")
    if model.placement()[0].type != "cpu":
        raise InputError("llama.cpp cannot take part: it is a peer on the CPU only. Set model.devices=cpu.")
    try:
        from branchwise.engine.benchmark.systems.llama_cpp import open_llama
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"llama.cpp cannot take part: {first_line(error)}") from error
    return open_llama(model, branches, tokens)
