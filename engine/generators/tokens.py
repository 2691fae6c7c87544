"""What the generators share whose tokenizer and chat template we hold."""

from collections.abc import Mapping, Sequence
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Message, Tokenizer
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.thinking import CLOSING, Phase, Thought


class TokenGenerator(Generator):
    _tokenizer: Tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def check_template_arguments(self, arguments: Mapping[str, Any]) -> None:
        template = str(self.tokenizer.hf.chat_template)
        for name, value in arguments.items():
            if value and name not in template and not (name == "today" and "strftime_now" in template):
                raise InputError(f"chat_template_kwargs has {name!r:.80}, which this model's template does not read.")

    def adapt(self, prompt: Prompt) -> Prompt:
        if prompt.thinking and not self.tokenizer.thinks(prompt.system):
            raise InputError(
                f"{self.name} does not think: its chat template knows nothing of thoughts. "
                "Choose another prompt, such as boxed, or a thinking model."
            )
        return prompt

    def encode(self, prompt: Prompt, question: str, history: Sequence[Message], raw: bool) -> list[int]:
        if raw:
            return self.tokenizer.encode_raw(question)
        messages = prompt.messages(question, history)
        return self.tokenizer.encode_chat(messages, prompt.template_arguments, prompt.tools(question))

    def encode_for_verdict(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode_chat([{"role": "user", "content": text}])
        if Thought.after(tokens, self.tokenizer).phase is Phase.THOUGHT:  # its template has no switch
            tokens += self.tokenizer.encode_own(CLOSING)
        return tokens
