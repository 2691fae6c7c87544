"""Compiles a JSON schema or a list of choices into an llguidance matcher, which says what tokens may come next."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 2**15

Matcher = Any  # llguidance's, which is imported only when one is needed

# With free white space, a model that wants to write something else writes that without end.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_compilers: "WeakKeyDictionary[Tokenizer, Any]" = WeakKeyDictionary()


def compact(schema: Mapping[str, Any]) -> str:
    return json.dumps(schema, separators=(",", ":"), ensure_ascii=False)


def compile_schema(schema: Mapping[str, Any], tokenizer: Tokenizer) -> Matcher:
    """Returns a matcher at the start of the text. It is shared, so copy it before advancing it."""
    if len(text := compact(schema)) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"A JSON schema can have at most {MAX_SCHEMA_CHARACTERS} characters.")
    return _compile("json", text, tokenizer)


def compile_choices(choices: Sequence[str], tokenizer: Tokenizer) -> Matcher:
    """Returns a matcher of its own for a space and one of the choices, which a full stop may follow."""
    listed = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return _compile("lark", f'start: CHOICE\nCHOICE: " " ({listed}) "."?', tokenizer).deep_copy()


def _compile(language: str, text: str, tokenizer: Tokenizer) -> Matcher:
    if tokenizer not in _compilers:
        _compilers[tokenizer] = _compiler(tokenizer)
    return _compilers[tokenizer](language, text)


def _compiler(tokenizer: Tokenizer) -> Any:
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer

    size = max(tokenizer.vocabulary, len(tokenizer.hf))
    vocabulary = from_tokenizer(tokenizer.hf, size, sorted(tokenizer.end_tokens))

    @lru_cache(maxsize=32)
    def compile_text(language: str, text: str) -> Matcher:
        try:
            source = LLMatcher.grammar_from_json_schema(text, _SPACING) if language == "json" else text
            matcher = LLMatcher(vocabulary, source, log_level=0)
        except ValueError as error:
            raise InputError(f"The JSON schema cannot be enforced: {error!s:.300}") from None
        matcher.compute_bitmask()  # which finds a schema that nothing satisfies
        check(matcher)
        return matcher

    return compile_text


def check(matcher: Matcher) -> None:
    if matcher.is_error():
        raise InputError(f"The JSON schema cannot be enforced: {matcher.get_error().splitlines()[0]:.300}")
