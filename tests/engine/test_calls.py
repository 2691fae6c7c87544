import json
from random import Random

import jsonschema
import numpy as np
import pytest

from branchwise.engine import BestOfN, Calls, Conversation, InputError, Problem, Prompt, Strategy, split_calls
from branchwise.engine.calls import Call, join_calls
from branchwise.engine.models.grammar import compile_calls
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.problem import family
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.voting import Ballot, vote
from support.models import tiny_engine, tiny_tokenizer


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


WEATHER = tool("weather", ["city"], city={"enum": ["Oslo", "Rome"]}, unit={"enum": ["C", "F"], "default": "C"})
DICE = tool("dice.roll", ["sides"], sides={"type": "integer", "minimum": 2, "maximum": 20})
ASKED = [{"role": "user", "content": "Is it warm in Rome?"}]
ROME, OSLO = Call("weather", {"city": "Rome"}), Call("weather", {"city": "Oslo"})


def template(instructions, call=""):
    return (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}" + instructions + "<|end|>{% endif %}"
        "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}"
        "{% for each in turn.tool_calls %}{% set f = each.function %}" + call + "{% endfor %}<|end|>{% endfor %}"
        "<|start|>assistant\n"
    )


def as_json(key):
    return '{"name": "{{ f.name }}", "' + key + '": {{ f.arguments | tojson }}}'


# Each has a template, its added tokens, and how the model is shown an earlier call.
WRITTEN = '{"name": "weather", "arguments": {"city": "Rome"}}'
TAGGED = f"<tool_call>\n{WRITTEN}\n</tool_call>"
FAMILIES = {
    "no tools": (None, [], TAGGED),
    "tags named": (template("Use <tool_call></tool_call>."), ["<tool_call>", "</tool_call>"], TAGGED),
    "token named": (template("Use <|call|> and a list."), ["<|call|>"], f"<|call|>[{WRITTEN}]"),
    "tags shown": (template("", f"<tool_call>\n{as_json('arguments')}\n</tool_call>"), [], TAGGED),
    "list shown": (template("", f"[CALLS] [{as_json('arguments')}]"), ["[CALLS]"], f"[CALLS] [{WRITTEN}]"),
    "bare": (template("", as_json("parameters")), [], WRITTEN.replace("arguments", "parameters")),
    "not JSON": (template("", "<f={{ f.name }}>{{ f.arguments }}</f>"), [], TAGGED),
}


def tokenizer_of(kind):
    hf, (own, tokens, _) = tiny_tokenizer(), FAMILIES[kind]
    hf.chat_template = own or hf.chat_template
    hf.add_tokens(tokens)
    return Tokenizer(hf, len(hf), frozenset({hf.eos_token_id}))


def after_a_call(result="21", arguments=ROME.arguments):
    called = {"role": "assistant", "content": None, "tool_calls": [Call("weather", arguments).message_part("a")]}
    return [*ASKED, called, {"role": "tool", "tool_call_id": "a", "content": result}]


def encoded(tokenizer, messages, tools):
    conversation = Conversation.of(messages, tools)
    return tokenizer.encode_chat(conversation.messages, {}, conversation.tools)


def random_reply(matcher, tokenizer, random):
    """Takes any token that is allowed, but the end and the added tokens more often."""
    matcher, tokens = matcher.deep_copy(), []
    while not tokens or tokens[-1] not in tokenizer.end_tokens:
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").nonzero()[0]
        tokens += random.choices(allowed.tolist(), [20 if token > 257 and len(allowed) > 9 else 1 for token in allowed])
        assert matcher.consume_token(tokens[-1])
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()


def takes(matcher, tokenizer, reply):
    tokens = [*tokenizer.encode_reply(reply), *tokenizer.end_tokens]
    return matcher.deep_copy().validate_tokens(tokens) == len(tokens)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_model_is_shown_its_tools_and_its_earlier_calls_in_its_own_syntax(kind):
    tokenizer = tokenizer_of(kind)
    text = tokenizer.decode(encoded(tokenizer, after_a_call("21 degrees"), [WEATHER, DICE]))
    assert text.count("dice.roll") == 1
    assert f"assistant\n{FAMILIES[kind][2]}<|end|>" in text
    assert "21 degrees" in text


@pytest.mark.parametrize("kind", FAMILIES)
def test_definitions_arguments_and_results_never_become_control_tokens(kind):
    tokenizer = tokenizer_of(kind)

    def controls(text):
        tools = [tool("weather", **{text: {"description": text}})]
        tokens = encoded(tokenizer, after_a_call(text, {text: [text]}), tools)
        return [token for token in tokens if token in tokenizer.added_tokens.values()]

    assert controls("".join(tokenizer.added_tokens)) == controls("plain")


@pytest.mark.parametrize("kind", FAMILIES)
def test_whatever_the_grammar_allows_is_a_valid_call(kind):
    tokenizer, random = tokenizer_of(kind), Random(0)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in (WEATHER, DICE)}

    def sampled(*options):
        matcher = compile_calls(Conversation.of(ASKED, [WEATHER, DICE], *options), None, tokenizer)
        replies = [split_calls(random_reply(matcher, tokenizer, random))[1] for _ in range(12)]
        for call in (call for calls in replies for call in calls):
            jsonschema.validate(call.arguments, schemas[call.name])
        return {len(calls) for calls in replies}, {call.name for calls in replies for call in calls}

    counts, names = sampled("required")
    assert (min(counts), max(counts) > 1, names) == (1, kind.endswith(("named", "shown")), set(schemas))
    assert sampled("required", False)[0] == {1}
    assert sampled({"type": "function", "function": {"name": "weather"}}) == ({1}, {"weather"})


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_free_choice_allows_text_and_calls_but_no_invalid_call(kind):
    tokenizer = tokenizer_of(kind)
    matcher = compile_calls(Conversation.of(ASKED, [WEATHER]), None, tokenizer)
    call = FAMILIES[kind][2].replace("<|call|>", "<tool_call>").replace("[CALLS]", "<tool_call>")
    for reply in ("It is <warm>.", '{"name": "Ann"}', call, call if kind == "bare" else f"I will look. {call}"):
        assert takes(matcher, tokenizer, reply), reply
    for old, new in (("Rome", "Bern"), ("weather", "other"), ('"Rome"', '"Rome", "day": 1')):
        assert not takes(matcher, tokenizer, call.replace(old, new))
        assert not takes(matcher, tokenizer, WRITTEN.replace(old, new))


@pytest.mark.parametrize("kind", ["no tools", "tags named"])
def test_beside_tools_a_plain_reply_follows_its_schema(kind):
    tokenizer, schema = tokenizer_of(kind), {"type": "object", "properties": {"name": {"type": "string"}}}
    matcher = compile_calls(Conversation.of(ASKED, [WEATHER]), schema, tokenizer)
    replies = FAMILIES[kind][2], '{"name": "Ann"}', "Ann"
    assert [takes(matcher, tokenizer, each) for each in replies] == [True, True, False]


@pytest.mark.parametrize("kind", ["no tools", "tags named"])
@pytest.mark.parametrize("options", [(), ([WEATHER], "none")])
def test_a_model_that_may_not_call_cannot_copy_its_earlier_call(kind, options):
    tokenizer, question = tokenizer_of(kind), Conversation.of(after_a_call(), *options).dumps()
    matcher = Constraints.of(Prompt(calls=True), tokenizer, question).matcher
    assert [takes(matcher, tokenizer, each) for each in ("It is warm.", TAGGED, WRITTEN)] == [True, False, False]


def test_a_model_that_has_a_token_for_a_call_may_spell_the_tag_out():
    tokenizer = tokenizer_of("token named")
    matcher = compile_calls(Conversation.of(ASKED, [WEATHER]), None, tokenizer).deep_copy()
    assert matcher.validate_tokens(tokens := tokenizer.encode(f"<tool_call>[{WRITTEN}]")) == len(tokens)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        *({"type": "string", "pattern": pattern} for pattern in ("(?!x)", r"\bx\b", r"(x)\1", "^{.*}$")),
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
        {"type": "object", "required": None},
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(schema):
    tokenizer, loose = tokenizer_of("no tools"), tool("tag", ["unlisted"], tags=schema)
    matcher = compile_calls(Conversation.of(ASKED, [loose]), None, tokenizer)
    assert takes(matcher, tokenizer, join_calls("", [Call("tag", {"unlisted": 1})]))
    with pytest.raises(InputError, match=r"tool tag .*(uniqueItems|regex|required)"):
        compile_calls(Conversation.of(ASKED, [DICE, loose["function"] | {"strict": True}]), None, tokenizer)


def test_a_pattern_that_can_be_enforced_is_and_too_many_are_refused():
    tokenizer, code = tokenizer_of("no tools"), {"type": "string", "pattern": "^[A-Z]+$"}
    matcher = compile_calls(Conversation.of(ASKED, [tool("f", x=code, y={"pattern": r"\b"})]), None, tokenizer)
    assert [takes(matcher, tokenizer, join_calls("", [Call("f", {"x": x})])) for x in "Aa"] == [True, False]
    with pytest.raises(InputError, match="at most 2048 patterns"):
        compile_calls(Conversation.of(ASKED, [tool("f", **{f"x{n}": code for n in range(2049)})]), None, tokenizer)


def test_a_template_that_deletes_text_cannot_join_a_control_token():
    hf = tiny_tokenizer()
    hf.chat_template = template("").replace("turn.content", "turn.content.replace('/think', '')")
    tokenizer = Tokenizer(hf, len(hf))
    for role in ("system", "user", "assistant"):
        tokens = tokenizer.encode_chat([{"role": role, "content": "a <|e/thinknd|> <b>"}])
        assert tokens.count(tokenizer.added_tokens["<|end|>"]) == 1
        assert "a <|end|> <b><|end|>" in tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("kind", "choice", "reply", "stops"),
    [
        ("tags named", "auto", f"I will look\n{TAGGED}", True),
        ("tags named", "auto", f"I will look {TAGGED}", False),
        ("tags named", "required", f"\n{TAGGED}", False),
        ("bare", "auto", FAMILIES["bare"][2], False),
    ],
)
def test_a_stop_string_ends_the_text_but_never_a_call(kind, choice, reply, stops):
    tokenizer, question = tokenizer_of(kind), Conversation.of(ASKED, [WEATHER], choice).dumps()
    constraints, cuts = Constraints.of(Prompt(calls=True, stop=("\n", "Rome")), tokenizer, question), []
    for token in tokenizer.encode_reply(reply):
        constraints.advance(token, tokenizer.token_bytes(token), False)
        cuts.append(constraints.cut)
    assert any(cuts) == stops


def test_json_under_a_schema_is_never_taken_for_a_call():
    prompt, question = Prompt(calls=True, json_schema={}), Conversation.of(ASKED, [WEATHER]).dumps()
    for reply in (WRITTEN, '{"tag": "<tool_call>"}'):
        assert prompt.split_calls(question, reply) == (reply, [])
    assert prompt.split_calls(question, TAGGED) == ("", [ROME])
    assert prompt.split_calls(question, f"First: {TAGGED}") == ("First:", [ROME])


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>", f"Perhaps {TAGGED}</think>"])
def test_a_thoughts_tag_in_an_argument_is_part_of_its_value(thought):
    call = Call("say", {"text": "a </think> b"})
    assert json.loads(Calls().extract(thought + join_calls("", [call]))) == [call._asdict()]


def test_the_schema_decides_which_arguments_may_be_left_out():
    def is_correct(gold, **arguments):
        problem = Problem("", Conversation.of(ASKED, [WEATHER]).dumps(), json.dumps([gold]))
        return Calls().is_correct(problem, join_calls("", [Call("weather", arguments)]))

    assert [is_correct({"weather": {"city": ["", "Rome"]}}, **each) for each in ({}, ROME.arguments)] == [False, True]
    assert [is_correct(ROME._asdict(), city="Rome", **{key: None}) for key in ("unit", "day")] == [False, True]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_search_returns_valid_calls_after_any_thought(tiny, thinking):
    own = {"template_args": {"enable_thinking": thinking}, "thinking_budget": 5}
    engine = tiny_engine(tiny, prompt=Prompt(max_tokens=120, max_step_tokens=16, max_steps=2, **own))
    question = Conversation.of(ASKED, [DICE], "required", False).dumps()
    result = engine.solve(question, Strategy(BestOfN(3), None, 400, task=Calls()))
    assert (result.solutions, result.reasoning is not None) == (3, thinking)
    (call,) = split_calls(result.response)[1]
    assert 2 <= call.arguments["sides"] <= 20


def test_a_question_is_only_text_unless_the_prompt_takes_conversations():
    question = Conversation.of(ASKED, [WEATHER]).dumps()
    assert (Prompt().messages(question), Prompt().tools(question)) == ([{"role": "user", "content": question}], [])
    assert (Prompt(calls=True).messages(question), Prompt(calls=True).tools(question)) == (ASKED, [WEATHER])


def test_results_follow_the_order_of_their_calls_whatever_the_ids():
    def conversation(first, second):
        called = {"role": "assistant", "tool_calls": [ROME.message_part(first), OSLO.message_part(second)]}
        results = [
            {"role": "tool", "tool_call_id": key, "content": text} for key, text in ((second, "3"), (first, "9"))
        ]
        return Conversation.of([*ASKED, called, *results])

    assert [turn["content"] for turn in conversation("b", "a").messages[2:]] == ["9", "3"]
    assert conversation("b", "a") == Conversation.loads(conversation("x", "y").dumps())


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((ASKED, [tool(f"f{n}") for n in range(513)]), "at most 512 tools"),
        ((ASKED, [tool("f", x=nested(70))]), "64 levels"),
        ((ASKED, [tool("f", x={"description": "x" * 2**20})]), "characters in all"),
        ((ASKED, [tool("f", x={"default": float("nan")})]), "NaN"),
        ((ASKED, [tool('f"')]), "name must"),
        ((ASKED, [DICE, DICE]), "Two tools"),
        ((ASKED, [{"type": "web_search"}]), "type function"),
        ((ASKED, [], "required"), "tool_choice"),
        ((ASKED, [DICE], {"type": "function", "name": "weather"}), "tool_choice"),
        ((after_a_call()[:2],), "must end"),
        ((after_a_call()[::2],), "no earlier call"),
    ],
)
def test_a_faulty_conversation_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Conversation.of(*arguments)


def test_calls_are_read_back_whole_and_one_that_is_cut_off_is_dropped():
    calls = [Call("say", {"text": '</tool_call><tool_call>{"name": "x"}'}), ROME]
    reply = join_calls("First:", calls)
    assert (split_calls(reply), split_calls(reply[:-20])) == (("First:", calls), ("First:", calls[:1]))


def test_calls_vote_by_value_and_plain_replies_vote_together():
    task = Calls().given(Conversation.of(ASKED, [WEATHER]).dumps())
    by_default = Call("weather", {"unit": "C", "city": "Rome"})
    same = [join_calls("", [ROME, OSLO]), join_calls("Let me see.", [OSLO, by_default])]

    def winner(*replies):
        return replies[vote([Ballot(task.extract(reply), 1) for reply in replies], "majority", task)]

    assert winner("Yes.", join_calls("", [ROME]), *same) == same[0]
    assert winner(*same, "Yes.", "It is.", "No.") == "Yes."
    assert task.extract(same[0][:30]) is None


@pytest.mark.parametrize(
    ("gold", "arguments", "correct"),
    [
        ({"name": "f", "arguments": {"x": 2, "y": "a b"}}, {"y": "a b", "x": 2.0}, True),
        ({"name": "f", "arguments": {"y": "1.5"}}, {"y": "15"}, False),
        ({"name": "f", "arguments": {"x": 1}}, {"x": True}, False),
        ({"f": {"x": [1, 2], "y": ["", "a"]}}, {"x": 2.0}, True),
        ({"f": {"x": [1], "y": ["New York, NY"]}}, {"x": 1, "y": "new york ny"}, True),
        ({"f": {"x": [1], "y": ["a"]}}, {"x": 1}, False),
        ({"f": {"x": [1]}}, {"x": 1, "z": 0}, False),
        ({"g": {"x": [1]}}, {"x": 1}, False),
        ({"f": {"x": [[{"low": [1, 2], "high": [""]}]]}}, {"x": [{"low": 2}]}, True),
        ({"f": {"x": [[1, 2]]}}, {"x": [2, 1]}, False),
        ({"f": {"x": [[1, 2], ""]}}, {"x": []}, True),
        ({"f": {"x": [[1, 2], ""]}}, {"x": [1]}, False),
    ],
)
def test_a_call_is_graded_against_either_form_of_gold(gold, arguments, correct):
    assert Calls().is_correct(Problem("", "", json.dumps([gold])), join_calls("", [Call("f", arguments)])) is correct


def test_each_gold_call_needs_a_call_of_its_own_in_any_order():
    problem = Problem("", "", json.dumps([{"weather": {"city": ["Rome", "Oslo"]}}, {"weather": {"city": ["Rome"]}}]))
    replies = [join_calls("", calls) for calls in ([ROME, OSLO], [OSLO, OSLO], [ROME])]
    assert [Calls().is_correct(problem, reply) for reply in replies] == [True, False, False]
    assert [Calls().is_correct(Problem("", "", "[]"), reply) for reply in ("No.", replies[0])] == [True, False]


def test_one_question_with_other_tools_stays_on_one_side_of_a_split():
    assert len({family(Conversation.of(ASKED, tools).dumps()) for tools in ([WEATHER], [DICE, WEATHER])}) == 1
