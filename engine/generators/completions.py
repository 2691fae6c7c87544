"""A generator behind `/v1/completions`. Only its tokenizer is read, so the server may run any architecture."""

import os
from collections.abc import Sequence

from branchwise.engine.errors import InputError
from branchwise.engine.models import checkpoint
from branchwise.engine.models.identity import model_identity
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.connection import Connection, Endpoint
from branchwise.engine.remote.replies import probability_of_yes
from branchwise.engine.remote.server import Server
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.generator import Capability, Generator
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.server_policy import ServerPolicy


class CompletionsGenerator(Generator):
    def __init__(self, model: ModelConfig) -> None:
        key, limits = os.environ.get(model.key_variable, "").strip(), (model.max_requests, model.retry_seconds)
        connection = Connection(Endpoint(str(model.url), model.section, model.key_variable, key, *limits))
        hf = checkpoint.read_tokenizer(model.name)
        if not (ends := checkpoint.read_end_tokens(model.name, hf)):
            raise InputError(f"{model.name} names no token that ends a text. Set eos_token in its tokenizer's config.")
        self.tokenizer = Tokenizer(hf, max(hf.get_vocab().values()) + 1, ends)
        self._server = server = Server(connection, model.served_name or model.name, self.tokenizer)
        known = server.context or checkpoint.read_text_config(model.name).get("max_position_embeddings")
        if not (lengths := [length for length in (model.context, known) if length]):
            raise InputError(
                f"Neither {server.url} nor {model.name} gives a context length. Set {model.section}.context."
            )
        self.name, self.fingerprint, self.context = model.name, server.fingerprint, min(lengths)
        self.identity = f"{model_identity(model.name, weights=False)}-{server.fingerprint}"
        self.capabilities = frozenset([Capability.LOGPROBS] if server.has_logprobs else [])

    def open_policy(
        self, prompt: Prompt, question: str, tokens: Sequence[int], seed: bytes, taps: tuple[int, ...]
    ) -> ServerPolicy:
        return ServerPolicy(self._server, self.tokenizer, self.context, prompt, question, tokens, seed)

    async def probability_of_yes(self, tokens: Sequence[int], usage: TreeUsage) -> float:
        self._server.check_prompt(tokens)
        top = await self._server.likeliest(tokens)
        usage.computed += len(tokens)
        return probability_of_yes(top)
