"""llama.cpp as a peer, with one unified cache in which branches share their prefixes, and with no sampling."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as api
import numpy as np
import torch
from numpy.typing import NDArray

from branchwise.engine.benchmark.config import now
from branchwise.engine.benchmark.systems.base import Decoded
from branchwise.engine.errors import InputError
from branchwise.engine.kv.cache import common_length
from branchwise.engine.search.node import Node
from branchwise.engine.search.runtime_policy import handle_of

_MOST_BRANCHES = 255  # llama.cpp has 256 sequences, and the prompt takes one
_BATCH = 512
_PROMPT = 0  # the prompt's sequence id

Row = tuple[int, int, int]  # sequence, position, token


class Llama:
    name = "llama.cpp"

    def __init__(self, stack: ExitStack, model: Any, bits: int, flash: bool, branches: int, tokens: int) -> None:
        self.weight_bits, self.setting = bits, "flash attention" if flash else "plain attention"
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = tokens + _BATCH, branches + 1, True
        options.n_batch = options.n_ubatch = _BATCH
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = _made(api.llama_init_from_model(model, options), "a context")
        stack.callback(api.llama_free, self._context)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        stack.callback(api.llama_batch_free, self._batch)
        self._memory = api.llama_get_memory(self._context)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._prompt: list[int] = []
        self._rows = 0

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        self._drop(_PROMPT, kept)
        self._prompt, start = prompt, now()
        self._feed([(_PROMPT, position, prompt[position]) for position in range(kept, len(prompt))], 1)
        return now() - start

    def logits(self) -> NDArray[np.float32]:
        """Returns the logits of the last row that was fed."""
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocabulary,)).copy()

    def decode(self, branches: int, tokens: int) -> Decoded:
        sequences, length, start = range(1, branches + 1), len(self._prompt), now()
        for sequence in sequences:
            self._fork(_PROMPT, sequence)
        for at in range(length, length + tokens):
            self._feed([(sequence, at, sequence * at % self._vocabulary) for sequence in sequences], branches)
        seconds = now() - start
        for sequence in sequences:
            self._drop(sequence)
        return Decoded(seconds, length + branches * tokens)

    def regrow(self, levels: Sequence[Sequence[Node]]) -> int:
        """Computes only each candidate's own tokens, and skips its last token unless it has children."""
        root, before = levels[0][0].parent, self._rows
        assert root is not None
        prompt = handle_of(root).branch.tokens.tolist()
        self.prefill(prompt, common_length(self._prompt, prompt[:-1]))
        held = {root: _PROMPT}
        for level in levels:
            free = itertools.filterfalse(set(held.values()).__contains__, itertools.count(1))
            sequences = dict(zip(level, free, strict=False))
            steps: list[list[Row]] = []
            for node, sequence in sequences.items():
                assert node.parent is not None
                self._fork(held[node.parent], sequence)
                fed = node.tokens if node.children else node.tokens[:-1]
                steps.append(
                    [(sequence, at, token) for at, token in enumerate(fed, handle_of(node.parent).branch.size)]
                )
            for column in itertools.zip_longest(*steps):
                rows = [row for row in column if row]
                self._feed(rows, len(rows))
            kept = {node: sequence for node, sequence in sequences.items() if node.children}
            for sequence in {*held.values(), *sequences.values()} - {_PROMPT, *kept.values()}:
                self._drop(sequence)
            held = kept
        return self._rows - before

    def _feed(self, rows: Sequence[Row], outputs: int) -> None:
        """Computes the rows, with logits for the last `outputs` of them."""
        batch, self._rows = self._batch, self._rows + len(rows)
        for first in range(0, len(rows), _BATCH):
            chunk = rows[first : first + _BATCH]
            batch.n_tokens = len(chunk)
            for i, (sequence, position, token) in enumerate(chunk):
                batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, position, 1, sequence
                batch.logits[i] = first + i >= len(rows) - outputs
            if status := api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}.")
        api.llama_synchronize(self._context)

    def _fork(self, parent: int, child: int) -> None:
        api.llama_memory_seq_cp(self._memory, parent, child, -1, -1)

    def _drop(self, sequence: int, position: int = 0) -> None:
        api.llama_memory_seq_rm(self._memory, sequence, position, -1)


@contextmanager
def open_llama(gguf: Path, bits: int, branches: int, tokens: int) -> Iterator[list[Llama]]:
    """Yields one peer with flash attention and one without, since which is faster depends on the workload."""
    if branches > _MOST_BRANCHES:
        raise InputError(f"llama.cpp cannot take part: it holds {_MOST_BRANCHES} branches, and not {branches}.")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)  # it prints its notes as errors
    api.llama_backend_init()
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors.startswith("AVX") and f"{vectors} = 1".encode() not in api.llama_print_system_info():
        raise InputError(f"llama.cpp cannot take part: it was built without {vectors}. `make bench` compiles it here.")
    with ExitStack() as stack:
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        loaded = _made(api.llama_model_load_from_file(bytes(gguf), options), "its copy of the model")
        stack.callback(api.llama_model_free, loaded)
        yield [Llama(stack, loaded, bits, flash, branches, tokens) for flash in (True, False)]


def _made(pointer: Any, what: str) -> Any:
    if not pointer:
        raise InputError(f"llama.cpp cannot take part: it failed to make {what}. Set bench.peers=[transformers].")
    return pointer
