"""Encodes and decodes text. A user's text never becomes a control token, and generated tokens are never re-encoded."""

import inspect
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

from jinja2 import TemplateError

from branchwise.engine.calls import CLOSE_CALL, OPEN_CALL, Call, Json
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.models.call_syntax import CallSyntax

Message = Mapping[str, Any]  # as in OpenAI's chat API

THOUGHT_TAGS = OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"
DATE = "2025-07-01"  # for templates that print today's, which would change a seeded run at midnight
_TOOL_TAG = re.compile(r"(?i)[<\[].*tool")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])([^\\]*?)\1\s*\)""")

# Byte-level BPE shows a printable byte as itself, and the other bytes, in order, as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Tokenizer:
    """Any thread can use it."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: frozenset[int] = frozenset()) -> None:
        self.hf, self.end_tokens, self.vocabulary = tokenizer, end_tokens, vocabulary
        added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self.added_tokens: dict[str, int] = {token.content: number for number, token in added.items()}
        # R1's turn markers are not flagged as special, but its template shows what they are.
        markers = {text for text in self.added_tokens if (text.strip() and text in template) or _TOOL_TAG.match(text)}
        special = {token.content for token in added.values() if token.special}
        self._tags: dict[int, str] = {
            number: token.content for number, token in added.items() if token.content in THOUGHT_TAGS
        }
        tags = set(self._tags.values())
        self._control, self._unflagged = _any_of(special | markers | tags), _any_of(markers - special - tags)
        start = rf"(?s:[<\[]|(?={self._control.pattern}).)"
        self._starts_in_text = re.compile(start)
        self._starts_in_reply = re.compile(f"(?!{OPEN_THOUGHT}|{CLOSE_THOUGHT}){start}")
        self.token_bytes = cache(self._token_bytes)
        # transformers sets options on its one backend at each call, which threads could not share.
        self._backends = {plain: copy(tokenizer.backend_tokenizer) for plain in (False, True)}
        for plain, backend in self._backends.items():
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = plain
        self._starts = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]

    @cached_property
    def call_syntax(self) -> CallSyntax:
        return CallSyntax.learn(lambda messages, tools: self._render(messages, {}, tools), self.added_tokens)

    def encode(self, text: str) -> list[int]:
        """Encodes plain text, adding no special token. A thought's tags are text that a model writes."""
        # The tokenizer would find an unflagged marker, unless it is cut in two.
        cuts = [0, *(found.start() + 1 for found in self._unflagged.finditer(text)), len(text)]
        return [token for start, end in pairwise(cuts) for token in self._tokenize(text[start:end], plain=True)]

    def encode_more(self, text: str) -> list[int]:
        """Encodes text that continues other text. SentencePiece would put a space before it."""
        tokens, anchor = self.encode(text), self.encode("\n")
        if b"".join(map(self.token_bytes, tokens)) == text.encode():
            return tokens
        anchored = self.encode(f"\n{text}")
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else tokens

    def encode_reply(self, text: str) -> list[int]:
        """Encodes text that the model wrote, with its own tokens around each tool call."""
        tags = {spelling: token for token, spelling in self._call_tags.items()}
        parts = re.split(f"({_any_of(tags).pattern})", text)
        return [token for part in parts for token in ([tags[part]] if part in tags else self.encode(part))]

    def spells_control_token(self, text: str) -> bool:
        return bool(self._control.search(text))

    def encode_own(self, text: str) -> list[int]:
        """Encodes text that no user has written, with its control tokens."""
        return self._tokenize(text, plain=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text with its control tokens."""
        return str(self.hf.decode(list(tokens), clean_up_tokenization_spaces=False))

    def encode_start(self, text: str) -> list[int]:
        """Encodes plain text after the BOS token, if the tokenizer has one."""
        start = self.hf.bos_token_id
        return ([] if start is None else [start]) + self.encode(text)

    def encode_raw(self, text: str) -> list[int]:
        """Encodes plain text, after the BOS token only if the tokenizer adds it by default."""
        return self.encode_start(text) if self._starts else self.encode(text)

    def encode_chat(
        self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None, tools: Sequence[Json] = ()
    ) -> list[int]:
        """Encodes a conversation up to the start of the assistant's next turn. `arguments` go to the chat template."""
        # Wherever given text could start a control token, a mark follows that character through the template. So the
        # token is known for text even if the template joins it, as SmolLM3's does by deleting "/think" from within it.
        mark = uuid.uuid4().hex

        def hide(value: Any, starts: re.Pattern[str] = self._starts_in_text) -> Any:
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hide(item) for item in value]
            if isinstance(value, str):
                return starts.sub(rf"\g<0>{mark}", value)
            return value

        def hidden(turn: Message) -> Json:
            # A template drops the thoughts of earlier replies by their tags, so those stay.
            starts = self._starts_in_text if turn["role"] in ("user", "tool") else self._starts_in_reply
            calls = [call | {"function": hide(Call.of(call)._asdict())} for call in turn.get("tool_calls", ())]
            return {**turn, "content": hide(turn["content"], starts), **({"tool_calls": calls} if calls else {})}

        turns, tools = list(map(hidden, messages)), hide(tools)
        if tools or any("tool_calls" in turn for turn in turns):
            turns, tools = self.call_syntax.for_template(turns, tools), tools if self.call_syntax.renders_tools else ()
        parts = self._render(turns, hide(arguments or {}), tools).split(mark)
        text, tokens, done = "".join(parts), [], 0
        for marked in accumulate(map(len, parts[:-1])):
            if marked > done and (found := self._control.match(text, marked - 1)):
                tokens += self.encode_own(text[done : found.start()]) + self._spell_out(found[0])
                done = found.end()
        return tokens + self.encode_own(text[done:])

    def thinks(self, system: str | None) -> bool:
        """Says whether the chat template has a switch for thinking, or the prompt opens a thought or asks for one."""
        messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": "1"}]
        on, off = (self._render(messages, {"enable_thinking": switch}) for switch in (True, False))
        # R1-0528's has no switch and leaves the opening to the model, but it drops the thoughts of earlier replies.
        return on != off or OPEN_THOUGHT in on or CLOSE_THOUGHT in str(self.hf.chat_template)

    def _spell_out(self, control: str) -> list[int]:
        return self.encode(control[0]) + self.encode(control[1:]) if control in THOUGHT_TAGS else self.encode(control)

    def _token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds to a text: none for a control token, and maybe part of a character."""
        if tag := self._tags.get(token) or self._call_tags.get(token):
            return tag.encode()
        return b"" if token in self.end_tokens else self._spell(token)

    def _tokenize(self, text: str, plain: bool) -> list[int]:
        tokens = self._backends[plain].encode_batch_fast([text], add_special_tokens=False)[0].ids  # frees the GIL
        if max(tokens, default=0) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gives token {max(tokens)}, and the model has only {self.vocabulary}. "
                "Save the model with its own tokenizer."
            )
        return list(tokens)

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any], tools: Sequence[Json] = ()) -> str:
        if not self.hf.chat_template:
            forms = {"system": "{}\n\n", "user": "Question: {}\nAnswer:\n", "assistant": "{}\n\n"}
            turns = [forms[message["role"]].format(message["content"]) for message in messages]
            return "".join([self.hf.bos_token or "", *turns])
        # These would go to transformers and not to the template, and one of them would replace it.
        reserved = {*inspect.signature(self.hf.apply_chat_template).parameters, "messages", "conversations", "self"}
        if taken := reserved & arguments.keys():
            raise InputError(f"{min(taken)} cannot be an argument of the chat template. Leave it out.")
        try:
            today = datetime.fromisoformat(str(arguments.get("today", DATE)))
        except ValueError:
            raise InputError("The chat template's argument today must be a date such as 2026-01-31.") from None
        # transformers takes no function as an argument, so each call for the date becomes a look-up.
        template = self.hf.get_chat_template(tools=tools or None)
        dates = {form: today.strftime(form) for _, form in _DATE_CALL.findall(template)}
        options = {"enable_thinking": False, **arguments, "fixed_dates": dates, "tools": tools or None}
        try:
            options["chat_template"] = _DATE_CALL.sub(r"fixed_dates[\1\2\1]", template)
            return str(self.hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options))
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses the prompt ({first_line(error)}). "
                "If it has no system turn, set prompt.system=null."
            ) from None

    @cached_property
    def _call_tags(self) -> dict[int, str]:
        """The model's own tokens around a call, with the one spelling that replies have for them."""
        tags = {self.call_syntax.opening: OPEN_CALL, self.call_syntax.closing: CLOSE_CALL}
        return {self.added_tokens[own]: tag for own, tag in tags.items() if own in self.added_tokens}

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


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
