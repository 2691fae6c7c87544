"""Chooses and opens the peers of a benchmark."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from branchwise.engine.benchmark.config import BenchConfig
from branchwise.engine.benchmark.systems.base import System
from branchwise.engine.benchmark.systems.hf import HuggingFace
from branchwise.engine.benchmark.systems.ik_llama_cpp import IkLlama
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling

log = logging.getLogger(__name__)

_REMEDY = "`make bench` compiles it, as does `pip install 'branchwise[bench]'`"


@contextmanager
def open_peers(
    model: ModelConfig, sampling: Sampling, config: BenchConfig, branches: int, tokens: int
) -> Iterator[list[System]]:
    """Yields the peers, sized for `branches` branches and `tokens` distinct tokens."""
    names = ("llama.cpp", "transformers") if config.peers is None else dict.fromkeys(config.peers)
    bits = 8 if model.quantize else 16
    with ExitStack() as stack:

        @cache
        def gguf() -> Path:
            if model.placement()[0].type != "cpu":
                raise InputError("llama.cpp cannot take part: it is a peer on the CPU only. Set model.devices=cpu.")
            if config.gguf:
                return Path(config.gguf).expanduser()
            if not find_spec("gguf"):
                raise InputError("llama.cpp cannot take part with no GGUF file. Set bench.gguf, or pip install gguf.")
            from branchwise.engine.benchmark.systems.gguf_export import export

            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="branchwise-"))) / "model.gguf"
            export(model.name, path, bits)
            return path

        peers: list[System] = []
        if "llama.cpp" in names:
            try:
                peers += stack.enter_context(_llama(gguf, bits, branches, tokens))
            except InputError as error:
                if config.peers:
                    raise
                log.warning("%s", error)
        if config.ik_llama_cpp:
            peers.append(IkLlama(Path(config.ik_llama_cpp).expanduser(), gguf(), bits, tokens))
        if "transformers" in names:
            peers.append(HuggingFace(model, sampling, config))
        yield peers


def _llama(gguf: Callable[[], Path], bits: int, branches: int, tokens: int) -> AbstractContextManager[Sequence[System]]:
    if not find_spec("llama_cpp"):
        raise InputError(f"llama.cpp cannot take part: it is not installed. {_REMEDY}.")
    try:
        from branchwise.engine.benchmark.systems.llama_cpp import open_llama
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"llama.cpp cannot take part: {first_line(error)}") from error
    return open_llama(gguf(), bits, branches, tokens)
