"""A real llama.cpp server, on loopback."""

import json
import os
import shutil
import subprocess

import httpx
import pytest
import transformers

from support.waiting import free_port, until

KEY = "a-key-for-the-model"


def convert(name, path, bits=32):
    """For SmolLM2, whose tokenizer is a byte-level BPE. A build for any processor is very slow in 16 bits."""
    from branchwise.engine.benchmark.systems.gguf_export import export

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def add_tokenizer(writer):
        control, merges = 3, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
        writer.add_token_types([control if n in tokenizer.added_tokens_decoder else 1 for n in range(len(tokenizer))])
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_eos_token_id(tokenizer.eos_token_id)
        writer.add_add_bos_token(False)

    export(name, path, bits, add_tokenizer)
    return path


class LlamaServer:
    def __init__(self, gguf, alias):
        if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
            pytest.skip("llama-server is neither on PATH nor named by LLAMA_SERVER")
        port = free_port()
        self.gguf = gguf
        self.url, self._log = f"http://127.0.0.1:{port}/v1", gguf.with_suffix(".log")
        self._command = [program, "--model", str(gguf), "--alias", alias, "--host", "127.0.0.1", "--port", str(port)]
        self._command += ["--api-key", KEY, "--threads", "1", "--parallel", "4", "--ctx-size", "4096", "--offline"]

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        until(self._is_up, pause=0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _is_up(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            return httpx.get(self.url.removesuffix("/v1") + "/health").is_success
        except httpx.TransportError:
            return False
