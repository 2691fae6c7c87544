"""A generator on our own runtime."""

from collections.abc import Sequence

from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.generators.tokens import TokenGenerator
from branchwise.engine.runtime.executor import DeviceExecutor
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.generator import Capability
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.runtime_policy import RuntimePolicy


class LocalGenerator(TokenGenerator):
    capabilities = frozenset(Capability)

    def __init__(self, model: LoadedModel) -> None:
        self._model, self.runtimes, self.page_size = model, (model.runtime,), model.runtime.cache.page_size
        self.name, self.fingerprint, self.identity = model.name, model.fingerprint, model.identity
        self.context, self._tokenizer = model.context, model.tokenizer
        self.parameters, self.kv_heads, self.weight_bits = model.parameters, model.kv_heads, model.weight_bits

    @property
    def model(self) -> LoadedModel:
        return self._model

    def compile_grammar(self, prompt: Prompt, question: str) -> None:
        Constraints.of(prompt, self.tokenizer, question)

    def open_policy(
        self, prompt: Prompt, question: str, tokens: Sequence[int], seed: bytes, taps: tuple[int, ...]
    ) -> RuntimePolicy:
        return RuntimePolicy(self._model, prompt, question, tokens, seed, taps)

    async def probability_of_yes(self, tokens: Sequence[int], usage: TreeUsage) -> float:
        runtime = self.runtime
        if len(tokens) > runtime.cache.pool.size * runtime.cache.page_size:
            raise TooLongError("The solution exceeds the judge's KV pool.")
        branch = runtime.cache.add(tokens)
        try:
            output = await runtime.prefill(branch, usage)
        finally:
            runtime.cache.prune(branch)
        assert isinstance(runtime.executor, DeviceExecutor)
        logits = runtime.executor.logits([output.state])[0].float()
        yes, no = (logits[self._first_tokens(word)].logsumexp(0) for word in ("Yes", "No"))
        if (score := (yes - no).sigmoid()).isnan():
            raise InputError("The judge's logits are NaN. Check its weights, or set its dtype to float32.")
        return float(score)

    def _first_tokens(self, word: str) -> list[int]:
        """Returns the first token of each spelling, less a lone space, which would start both words."""
        firsts = {self.tokenizer.encode(space + each)[0] for space in ("", " ") for each in (word, word.lower())}
        return sorted(token for token in firsts if self.tokenizer.token_bytes(token).strip())
