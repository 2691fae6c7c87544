"""Chooses and opens the peers of a benchmark."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.systems.base import Peer
from branchwise.engine.benchmark.systems.hf import HuggingFace
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling

log = logging.getLogger(__name__)


@contextmanager
def open_peers(
    model: ModelConfig, sampling: Sampling, config: BenchConfig, branches: int, tokens: int
) -> Iterator[list[Peer]]:
    """Yields the peers, sized for `branches` branches and `tokens` distinct tokens."""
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
