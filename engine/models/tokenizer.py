"""Encodes and decodes text. A user's text never becomes a control token, and generated tokens are never re-encoded."""

import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError

from branchwise.engine.errors import InputError, first_line

Message = Mapping[str, str]

# Byte-level BPE shows a printable byte as itself, and the other bytes, in order, as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: frozenset[int] = frozenset()) -> None:
        self.hf, self.end_tokens, self._vocabulary = tokenizer, end_tokens, vocabulary
        controls = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self.token_bytes = cache(self._token_bytes)

    def encode(self, text: str) -> list[int]:
        """Encodes plain text, adding no special token."""
        return self._tokenize(text, plain=True)

    def encode_start(self, text: str) -> list[int]:
        """Encodes plain text after the BOS token, if the tokenizer has one."""
        start = self.hf.bos_token_id
        return ([] if start is None else [start]) + self.encode(text)

    def encode_raw(self, text: str) -> list[int]:
        """Encodes plain text, after the BOS token only if the tokenizer adds it by default."""
        starts = self.hf.encode("a")[:1] == [self.hf.bos_token_id]
        return self.encode_start(text) if starts else self.encode(text)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Encodes a conversation with the chat template, up to the start of the assistant's next turn."""
        # Text that spells a control token passes through the template as hex between markers, and is encoded alone.
        mark = uuid.uuid4().hex

        def hide(text: str) -> str:
            return self._control.sub(lambda found: f"{mark}{found[0].encode().hex()}{mark}", text)

        rendered = self._render([{**message, "content": hide(message["content"])} for message in messages])
        tokens = []
        for index, part in enumerate(rendered.split(mark)):
            tokens += self.encode(bytes.fromhex(part).decode()) if index % 2 else self._tokenize(part, plain=False)
        return tokens

    def _token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds to a text: none for a control token, and maybe part of a character."""
        return b"" if token in self.end_tokens else self._spell(token)

    def _tokenize(self, text: str, plain: bool) -> list[int]:
        tokens = self.hf.encode(text, add_special_tokens=False, split_special_tokens=plain, verbose=False)
        if max(tokens, default=0) >= self._vocabulary:
            raise InputError(
                f"The tokenizer gives token {max(tokens)}, and the model has only {self._vocabulary}. "
                "Save the model with its own tokenizer."
            )
        return list(tokens)

    def _render(self, messages: Sequence[Message]) -> str:
        if not self.hf.chat_template:
            forms = {"system": "{}\n\n", "user": "Question: {}\nAnswer:\n", "assistant": "{}\n\n"}
            turns = [forms[message["role"]].format(message["content"]) for message in messages]
            return "".join([self.hf.bos_token or "", *turns])
        try:
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            return str(self.hf.apply_chat_template(messages, **options))
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refuses the prompt ({first_line(error)}). "
                "If it has no system turn, set prompt.system=null."
            ) from None

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        return (tokens := self.encode("a")), self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.hf.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _spell(self, token: int) -> bytes:
        # Decoded after another token, since SentencePiece drops the space that starts a text.
        anchor, before = self._anchor
        text = self._decode([*anchor, token])[len(before) :]
        if "\ufffd" not in text:
            return text.encode()
        name = self.hf.convert_ids_to_tokens(token)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTE_OF.__getitem__, name)) if set(name) <= _BYTE_OF.keys() else text.encode()
