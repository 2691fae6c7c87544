"""Compiles a JSON schema, tools or choices into an llguidance matcher, which says what tokens may come next."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from branchwise.engine.calls import BARE_CALL, OPEN_CALL, Conversation, Json, dumps
from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 2**15
MAX_PATTERNS = 2048  # in the tools of one request

Matcher = Any  # llguidance's, which is imported only when one is needed

# With free white space, a model that wants to write something else writes that without end.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# All text in which `split_calls` would find no call.
_TEXT = rf"TEXT: /(?s:.+)/ & ~/(?s:.*){OPEN_CALL}(?s:.*)/ & ~/\s*{BARE_CALL}(?s:.*)/"
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_OPENERS = {"allOf", "anyOf", "oneOf", "$ref"}  # which may bring more properties
_compilers: "WeakKeyDictionary[Tokenizer, Any]" = WeakKeyDictionary()


def compact(schema: Mapping[str, Any]) -> str:
    return json.dumps(schema, separators=(",", ":"), ensure_ascii=False)


def compile_schema(schema: Mapping[str, Any], tokenizer: Tokenizer) -> Matcher:
    """Returns a matcher at the start of the text. It is shared, so copy it before advancing it."""
    return _compile(f"start: {_reply(schema)}", tokenizer)


def compile_calls(conversation: Conversation, schema: Mapping[str, Any] | None, tokenizer: Tokenizer) -> Matcher:
    """Returns a shared matcher for the calls that are allowed, or for a plain reply, which follows any `schema`.

    Plain text can hold nothing that `split_calls` would take for a call, so every call that it finds is valid.
    """
    syntax, choice = tokenizer.call_syntax, conversation.tool_choice
    if dumps(conversation.functions).count('"pattern": "') > MAX_PATTERNS:
        raise InputError(f"The schemas of the tools can have at most {MAX_PATTERNS} patterns in all.")
    # A model that has never learned calls would go on making them, so it gets one a turn.
    is_parallel = conversation.parallel_tool_calls and isinstance(choice, str) and syntax.renders_tools
    lead = "TEXT" if choice == "auto" and schema is None else "SPACE"
    opening, closing = (_literal(tag, tokenizer) for tag in (syntax.opening, syntax.closing))
    body = "call"
    if syntax.listed:
        body = '"[" SPACE? call' + ' ("," SPACE? call)*' * is_parallel + ' SPACE? "]"'
    rest = f"SPACE? {body}" + (f" SPACE? {closing}" if closing else "")
    if is_parallel and not syntax.listed:
        rest += f" (SPACE? {opening} {rest})* SPACE?"
    if opening:
        # Any model may spell the tag out, as Granite does. The lexer is greedy, so that is one lexeme with its lead.
        own = f"{lead}? {opening} | " if syntax.opening in tokenizer.added_tokens else ""
        start = f"({own}OPENED) {rest}\nOPENED: {lead}? {dumps(OPEN_CALL)}"
    elif choice == "auto" and schema is not None:
        raise InputError("This model's calls are bare JSON, like a reply under a schema. Send tools or a schema.")
    else:
        start = "call"
    others = "" if choice != "auto" else "TEXT | call | " if schema is None else f"SPACE? {_reply(schema)} | "
    rules = [
        f"start: {others}{start}",
        f"call: {' | '.join(_call(function, syntax.key) for function in conversation.functions)}",
        _TEXT,
        r"SPACE: /[ \n]{1,2}/",
    ]
    try:
        return _compile("\n".join(rules), tokenizer)
    except InputError:
        for function in conversation.functions:
            try:
                _compile(f"start: {_call(function, syntax.key)}", tokenizer)
            except InputError as error:
                raise InputError(f"The tool {function['name']} cannot be called. {error}") from None
        raise


def compile_no_calls(tokenizer: Tokenizer) -> Matcher:
    """Returns a shared matcher for plain text."""
    return _compile(f"start: TEXT\n{_TEXT}", tokenizer)


def compile_choices(choices: Sequence[str], tokenizer: Tokenizer) -> Matcher:
    """Returns a matcher of its own for a space and one of the choices, which a full stop may follow."""
    listed = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return _compile(f'start: CHOICE\nCHOICE: " " ({listed}) "."?', tokenizer).deep_copy()


def _reply(schema: Mapping[str, Any]) -> str:
    if len(compact(schema)) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"A JSON schema can have at most {MAX_SCHEMA_CHARACTERS} characters.")
    return f"%json {compact({**schema, 'x-guidance': _SPACING})}"


def _call(function: Json, key: str) -> str:
    """A function takes no arguments but those that it lists. Unless it is strict, unknown keywords are passed over."""
    schema, lenient = function["parameters"], not function.get("strict")
    if lenient:
        schema = json.loads(compact(schema), object_hook=_enforceable)
    listed, required = schema.get("properties"), schema.get("required", [])
    is_whole = isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
    closed = {"additionalProperties": False} if is_whole and _OPENERS.isdisjoint(schema) else {}
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    head = f'{{"name": "{function["name"]}", "{key}": '
    return f'{dumps(head)} %json {compact({"type": "object", **closed, **schema, "x-guidance": options})} "}}"'


def _enforceable(schema: Json) -> Json:
    """Leaves out what llguidance would refuse, lenient or not. Many generators of schemas state a type's own bounds."""

    def is_refused(key: str, value: Any) -> bool:
        if key in _BOUNDS:
            return isinstance(value, int | float) and abs(value) >= 2**63 - 1
        if key == "pattern":
            return isinstance(value, str) and not _is_supported(value)
        return key in ("required", "properties") and value is None

    return {key: value for key, value in schema.items() if not is_refused(key, value)}


@lru_cache(maxsize=2 * MAX_PATTERNS)
def _is_supported(pattern: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: %json {compact({'type': 'string', 'pattern': pattern})}")


def _literal(text: str, tokenizer: Tokenizer) -> str:
    return f"<[{tokenizer.added_tokens[text]}]>" if text in tokenizer.added_tokens else text and dumps(text)


def _compile(text: str, tokenizer: Tokenizer) -> Matcher:
    if tokenizer not in _compilers:
        _compilers[tokenizer] = _compiler(tokenizer)
    return _compilers[tokenizer](text)


def _compiler(tokenizer: Tokenizer) -> Any:
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer

    size = max(tokenizer.vocabulary, len(tokenizer.hf))
    vocabulary = from_tokenizer(tokenizer.hf, size, sorted(tokenizer.end_tokens))

    @lru_cache(maxsize=32)
    def compile_text(text: str) -> Matcher:
        try:
            matcher = LLMatcher(vocabulary, text, log_level=0)
        except ValueError as error:
            raise InputError(f"The JSON schema cannot be enforced: {error!s:.300}") from None
        matcher.compute_bitmask()  # which finds a schema that nothing satisfies
        check(matcher)
        return matcher

    return compile_text


def check(matcher: Matcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0].rpartition("failed to compile JSON schema: ")[2]
        raise InputError(f"The JSON schema cannot be enforced: {cause:.300}")
