"""A generator behind `/v1/completions`. Only its tokenizer is read, so the server may run any architecture."""

from collections.abc import Sequence
from functools import cached_property

from branchwise.engine.errors import InputError
from branchwise.engine.generators.chat import ChatGenerator
from branchwise.engine.generators.tokens import TokenGenerator
from branchwise.engine.models import checkpoint
from branchwise.engine.models.identity import model_identity
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.connection import Connection
from branchwise.engine.remote.server import Server
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.generator import Capability, Generator
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.server_policy import ServerPolicy


class CompletionsGenerator(TokenGenerator):
    def __init__(self, model: ModelConfig, connection: Connection) -> None:
        try:
            hf = checkpoint.read_tokenizer(model.name)
        except InputError as error:
            raise InputError(
                f"{error} For a model whose files you do not have, set {model.section}.api=chat."
            ) from None
        if not (ends := checkpoint.read_end_tokens(model.name, hf)):
            raise InputError(f"{model.name} names no token that ends a text. Set eos_token in its tokenizer's config.")
        self._tokenizer = Tokenizer(hf, max(hf.get_vocab().values()) + 1, ends)
        self._server = server = Server(connection, model.served_name or model.name, self.tokenizer)
        known = server.context or checkpoint.read_text_config(model.name).get("max_position_embeddings")
        if not (lengths := [length for length in (model.context, known) if length]):
            raise InputError(
                f"Neither {server.url} nor {model.name} gives a context length. Set {model.section}.context."
            )
        self.name, self.fingerprint, self.context = model.name, server.fingerprint, min(lengths)
        self.identity = f"{model_identity(model.name, weights=False)}-{server.fingerprint}"
        logprobs = [Capability.LOGPROBS] * server.has_logprobs
        self.capabilities = frozenset([Capability.TOKENS, Capability.STEPS, *logprobs])
        self._config, self._connection = model, connection

    def for_question(self, prompt: Prompt, question: str) -> Generator:
        """Sends a schema or tools to the chat API, for whole replies, since no server resumes a grammar in a reply."""
        return self._chat if prompt.is_constrained(question) else self

    def compile_grammar(self, prompt: Prompt, question: str) -> None:
        self.for_question(prompt, question)  # whose first call waits for the server

    @cached_property
    def _chat(self) -> ChatGenerator:
        return ChatGenerator(self._config, self._connection, self.tokenizer)

    def open_policy(
        self, prompt: Prompt, question: str, tokens: Sequence[int], seed: bytes, taps: tuple[int, ...]
    ) -> ServerPolicy:
        return ServerPolicy(self._server, self.tokenizer, self.context, prompt, tokens, seed)

    async def probability_of_yes(self, tokens: Sequence[int], usage: TreeUsage) -> float:
        self._server.check_prompt(tokens)
        usage.computed += len(tokens)
        return await self._server.probability_of_yes(tokens)
