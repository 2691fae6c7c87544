"""ik_llama.cpp as a peer, through its own benchmark program. Its branches share the prompt, and it does not sample."""

import subprocess
from pathlib import Path

import torch

from branchwise.engine.benchmark.systems.base import Decoded
from branchwise.engine.errors import InputError


class IkLlama:
    """Each call starts `llama-batched-bench` anew, and takes the time that it reports, which leaves out loading."""

    name, setting = "ik_llama.cpp", ""

    def __init__(self, program: Path, gguf: Path, bits: int, tokens: int) -> None:
        self.weight_bits, threads = bits, str(torch.get_num_threads())
        self._command = [str(program), "-m", str(gguf), "-c", str(tokens + 512), "-t", threads, "-tb", threads]
        self._command += ["-pps", "-rtr"]  # share the prompt, and repack the weights for the processor

    def prefill(self, prompt: list[int]) -> float:
        self._length = len(prompt)
        return self._length / self._run(1, 1)["S_PP t/s"]

    def decode(self, branches: int, tokens: int) -> Decoded:
        row = self._run(branches, tokens)
        return Decoded(branches * tokens / row["S_TG t/s"], int(row["N_KV"]))

    def _run(self, branches: int, tokens: int) -> dict[str, float]:
        """Returns the one row of the table that it prints, by the columns' titles."""
        sizes = ["-npp", str(self._length), "-ntg", str(tokens), "-npl", str(branches)]
        try:
            done = subprocess.run(
                [*self._command, *sizes], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
        except OSError as error:
            raise InputError(f"bench.ik_llama_cpp must be the program llama-batched-bench: {error}") from error
        table = [line.strip("|").split("|") for line in done.stdout.splitlines() if line.startswith("|")]
        if done.returncode or len(table) < 3:
            raise InputError(f"ik_llama.cpp cannot take part. Its output ends:\n{done.stdout[-500:]}")
        return {title.strip(): float(cell) for title, cell in zip(table[0], table[-1], strict=True)}
