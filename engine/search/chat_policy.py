"""The policy that has a chat API write solutions. Each is one request, and one node under the root."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from branchwise.engine.calls import Call, Conversation, join_calls, split_calls
from branchwise.engine.errors import InputError, PrunedError, RefusedError, TooLongError
from branchwise.engine.models.tokenizer import CLOSE_THOUGHT, OPEN_THOUGHT, Message
from branchwise.engine.remote.chat import ALL_TOKENS, ChatReply, ChatServer
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.generator import Capability
from branchwise.engine.search.logit_options import LogitOptions
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.remote_policy import SEEDS, RemotePolicy
from branchwise.engine.search.steps import CUE_TOKENS, Cued, Prefilled, noise_key
from branchwise.engine.search.thinking import Phase, Thought

_ASK_FOR_ANSWER = 'State only your final answer, in one line that starts with "{}".'
_MOST_STOPS = 4  # that OpenAI takes
_UNKNOWN_TOKEN = -1  # the server says how many tokens it has sampled, and not which


class ChatPolicy(RemotePolicy):
    def __init__(
        self, server: ChatServer, prompt: Prompt, question: str, messages: Sequence[Message], seed: bytes
    ) -> None:
        super().__init__(seed, prompt_tokens=0)  # until a reply tells
        self._server, self._prompt, self._messages = server, prompt, messages
        self.thought, self.constraints = Thought(), None
        self._conversation = prompt.conversation(question) if prompt.tools(question) else None
        self._options = _tool_options(self._conversation) if self._conversation else {}
        if prompt.json_schema is not None:
            schema = {"name": "reply", "schema": prompt.json_schema}
            self._options["response_format"] = {"type": "json_schema", "json_schema": schema}
        if set(prompt.template_arguments) != {"enable_thinking"}:
            server.require("chat_template_kwargs")
        self._hints: dict[str, Any] = {"chat_template_kwargs": prompt.template_arguments}
        if prompt.thinking and prompt.thinking_budget is not None:
            self._hints |= dict.fromkeys(["thinking_token_budget", "thinking_budget_tokens"], prompt.thinking_budget)
        if prompt.stop and not (prompt.thinking or self._conversation):  # a server would cut a thought or a call too
            self._hints["stop"] = prompt.stop[:_MOST_STOPS]

    async def open(self) -> None:
        if self._conversation:
            await self._server.require_tools()

    async def step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        started, path, handle = time.time(), (*parent.path, index), self._new_handle(parent)
        most = min(self.room(parent), claim.granted - claim.used)
        if isinstance(sampling, Cued):
            most = min(most, CUE_TOKENS)
            reply = await self._ask_for_answer(parent, sampling.text.strip(), most)
            text, stop = _stated(reply, sampling.text)
        elif isinstance(sampling, Prefilled):
            raise Capability.STEPS.refusal("Continuing a given text")
        else:
            seed = noise_key(self._seed + repr(path).encode(), 0) % SEEDS
            hints = {"seed": seed, "temperature": sampling.temperature, "top_p": sampling.top_p}
            hints |= {"top_k": sampling.top_k or ALL_TOKENS}
            reply = await self._server.complete(self._messages, most, self._hints | hints, self._options)
            text, stop = self._solution(reply, is_last_of_budget=reply.tokens >= most < self.room(parent))
            self._prompt_tokens = reply.prompt_tokens
        # At least one, so that a search comes to an end. A server may go past its limit, which the budget must not.
        tokens = min(max(1, reply.tokens), most)
        claim.used, self._discarded = claim.used + tokens, self._discarded + max(0, reply.tokens - most)
        if handle.pruned:
            raise PrunedError
        if self.listener and not isinstance(sampling, Cued):
            self.listener(text.encode())
        thought = Thought(Phase.THOUGHT if reply.is_thinking else Phase.REPLY, min(tokens, reply.thought_tokens))
        return Node(
            parent,
            path,
            text.encode(),
            handle,
            (_UNKNOWN_TOKEN,) * tokens,
            logprob=reply.mean_logprob * tokens,
            temperature=sampling.temperature,
            times=(started, started),
            stop=stop,
            thought=thought,
        )

    def room(self, node: Node) -> int:
        return self._prompt.max_tokens - node.path_tokens

    def adjust(self, options: LogitOptions) -> None:
        penalties = {"frequency_penalty": options.frequency_penalty, "presence_penalty": options.presence_penalty}
        if options != LogitOptions(options.frequency_penalty, options.presence_penalty):
            raise Capability.TOKENS.refusal("repetition_penalty or logprobs")
        self._options |= {name: value for name, value in penalties.items() if value}

    async def _ask_for_answer(self, solution: Node, cue: str, most: int) -> ChatReply:
        """A chat API cannot continue a reply, so the cue is a further turn."""
        turns = [("assistant", solution.reply), ("user", _ASK_FOR_ANSWER.format(cue))]
        messages = [*self._messages, *({"role": role, "content": content} for role, content in turns)]
        try:
            return await self._server.answer_briefly(messages, most)
        except TooLongError:  # the solution still stands
            return ChatReply(finish_reason="length")

    def _solution(self, reply: ChatReply, is_last_of_budget: bool) -> tuple[str, Stop]:
        """Returns the text as our own runtime would have written it, and why it ends."""
        if self._prompt.thinking and not reply.reasoning and CLOSE_THOUGHT in reply.content:  # the template opened it
            reasoning, _, content = reply.content.partition(CLOSE_THOUGHT)
            reply = replace(reply, reasoning=reasoning, content=content)
        content, stop = self._cut(reply.content)
        thought = f"{OPEN_THOUGHT}{reply.reasoning}{CLOSE_THOUGHT * (not reply.is_thinking)}" * bool(reply.reasoning)
        if stop is None and reply.finish_reason == "length":
            return thought + content, Stop.BUDGET if is_last_of_budget else Stop.LENGTH_LIMIT
        try:
            content = self._with_calls(content, reply.calls) if self._conversation else content
        except InputError:  # a malformed call, which must not vote
            return thought + content, Stop.EMPTY
        if reply.finish_reason == "content_filter" or not content.strip():
            return thought + content, Stop.EMPTY
        is_json = _is_json(content) or (self._conversation and split_calls(content)[1])
        if self._prompt.json_schema is not None and not (is_json or self._prompt.stop):
            raise RefusedError("The model's server does not hold replies to a JSON schema. Leave the schema out.")
        return thought + content, stop or Stop.END_OF_TEXT

    def _cut(self, content: str) -> tuple[str, Stop | None]:
        """Ends the text before a stop string, or after a final step."""
        prompt, separator = self._prompt, self._prompt.step_separator
        cut = min((at for stop in prompt.stop if (at := content.find(stop)) >= 0), default=None)
        steps = content[:cut].split(separator)
        for count, step in enumerate(steps[:-1], 1):
            if prompt.final_step and prompt.ends_by_steps and re.search(prompt.final_step, step + separator):
                return separator.join(steps[:count]) + separator, Stop.ANSWER
        return content[:cut], None if cut is None else Stop.STOP_STRING

    def _with_calls(self, content: str, given: Sequence[Any]) -> str:
        """Raises `InputError` unless the calls are such as the request allows."""
        assert self._conversation
        text, calls = (content, list(map(Call.of, given))) if given else split_calls(content)
        names = {function["name"] for function in self._conversation.functions}
        if any(call.name not in names for call in calls) or not (calls or self._conversation.tool_choice == "auto"):
            raise InputError("The reply does not call the tools that it may.")
        return join_calls(text, calls if _is_parallel(self._conversation) else calls[:1])


def _tool_options(conversation: Conversation) -> dict[str, Any]:
    """A named function is sent as the only one, and required, since llama.cpp ignores the name."""
    tools = [{"type": "function", "function": function} for function in conversation.functions]
    options = {"tools": tools, "tool_choice": "auto" if conversation.tool_choice == "auto" else "required"}
    return options | ({} if _is_parallel(conversation) else {"parallel_tool_calls": False})


def _is_parallel(conversation: Conversation) -> bool:
    return conversation.parallel_tool_calls and isinstance(conversation.tool_choice, str)


def _stated(reply: ChatReply, cue: str) -> tuple[str, Stop]:
    """Returns the cue with the answer in the reply's first line."""
    line, ended, _ = reply.content.strip().partition("\n")
    if not line or (reply.finish_reason != "stop" and not ended):
        return cue, Stop.LENGTH_LIMIT
    _, repeated, answer = line.rpartition(cue.strip())
    return cue + (answer if repeated else f" {answer}"), Stop.ANSWER


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
