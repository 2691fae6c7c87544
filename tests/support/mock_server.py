"""A server on loopback that writes given solutions, in the dialect of one kind of server."""

import json
import math
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

from tokenizers.decoders import DecodeStream

from branchwise.engine.models.tokenizer import Tokenizer

DIALECTS = "vllm", "sglang", "llamacpp", "plain"
# At every position, the sampled token has the first of these log-probabilities. 30 rare tokens share the rest.
_LIKELIEST = {"Yes": -0.5, " yes": -2.5, "No": math.log((math.exp(-0.5) + math.exp(-2.5)) / 3)}
_LOGPROBS = _LIKELIEST | {f"rare {n}": math.log((1 - sum(map(math.exp, _LIKELIEST.values()))) / 30) for n in range(30)}
_HOSTED_FIELDS = {"model", "messages", "max_completion_tokens", "seed", "tools", "tool_choice", "response_format"}


class Mock:
    def __init__(self, hf, name, solutions, dialect, key=None, logprobs=True, **card):
        self.hf, self.name, self.dialect, self.key, self.logprobs = hf, name, dialect, key, logprobs
        self.solutions, self.bodies, self.card = solutions, [], card
        self.failures = self.truncations = 0  # how many of the next completions get 503, or half a body
        self.retry_after, self.times, self.is_full, self.weight_version = None, [], False, "default"
        self.running = self.most_running = self.pause = 0
        self.drops_tools = False  # as with a chat template that has none
        self._bytes = hf and Tokenizer(hf, len(hf)).token_bytes

    def answer(self, body, authorization):
        if self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": f"{authorization} is wrong"}
        if body is None:
            return 200, {"data": [{"id": self.name, "owned_by": self.dialect, "max_model_len": 512, **self.card}]}
        self.bodies.append(body)
        self.times.append(time.time())
        if self.failures:
            self.failures -= 1
            return 503, {"error": f"Busy, {authorization}"}
        if self.dialect == "vllm" and body["model"] != self.name:
            return 404, {"error": "No such model"}
        if "messages" in body:
            return self._chat(body)
        if self.dialect == "plain" and not isinstance(body["prompt"], str):
            return 422, {"error": "prompt must be text"}
        hf, prompt = self.hf, body["prompt"]
        prompt = [hf.bos_token_id, *hf.encode(prompt)] if isinstance(prompt, str) else prompt
        if refusal := self._refusal(body, len(prompt), body["max_tokens"]):
            return 400, {"error": {"message": refusal}}
        if self.dialect == "llamacpp" and hf.decode(prompt).endswith("\ufffd"):
            return 500, {"error": "Failed to parse input at pos 0"}
        return 200, self._complete(body, prompt)

    def _refusal(self, body, prompt, most):
        """vLLM 0.32 lowers a limit that the prompt leaves no room for, and refuses only one over the whole context."""
        context = self.card.get("max_model_len", 512)
        if prompt + most * (self.dialect == "sglang") > context:
            return f"This model's maximum context length is {context} tokens."
        if most < self.card.get("lowest_limit", 0):
            return "The limit on tokens is below the minimum value."
        if self.dialect != "vllm":
            return None
        if "thinking_token_budget" in body:
            return "thinking_token_budget is set but reasoning_config is not configured."
        if (body.get("top_logprobs") or body.get("logprobs") or 0) > 20:
            return "Requested sample logprobs are greater than max allowed: 20"
        return None if 0 < most <= context else f"max_tokens={most} must be from 1 to max_model_len={context}."

    def _chat(self, body):
        """A token is a character. A solution is a text or a message's fields, and `solutions` may be a function."""
        if self.dialect == "hosted" and (unknown := set(body) - _HOSTED_FIELDS):
            return 400, {"error": {"message": f"Unsupported parameter: {min(unknown)}"}}
        most = body.get("max_tokens") or body["max_completion_tokens"]
        prompt = sum(len(turn["content"]) for turn in body["messages"]) + 9 * ("tools" in body and not self.drops_tools)
        if refusal := self._refusal(body, prompt, most):
            return 400, {"error": {"message": refusal}}
        options = self.solutions(body) if callable(self.solutions) else self.solutions
        chosen = Random(body.get("seed")).choice(options) if body.get("temperature", 1) else options[0]
        message = {"content": chosen} if isinstance(chosen, str) else dict(chosen)
        thought, content = message.pop("thought", ""), message.get("content") or ""
        tokens = min(most, len(thought + content) + 1)
        message["reasoning" if self.dialect == "vllm" else "reasoning_content"] = thought[:most] or None
        message["content"] = content[: max(0, most - len(thought))] or None
        reason = "length" if len(thought + content) >= most else "tool_calls" if "tool_calls" in message else "stop"
        top = [{"token": token, "logprob": logprob} for token, logprob in _LOGPROBS.items()]
        entry = {"logprob": -0.5, "top_logprobs": top[: body.get("top_logprobs", 0)]}
        logprobs = {"content": [entry] * tokens} if body.get("logprobs") and self.logprobs else None
        choice = {"message": message, "finish_reason": reason, "logprobs": logprobs}
        usage = {"prompt_tokens": prompt, "completion_tokens": tokens}
        return 200, {"model": self.name, "choices": [choice], "usage": usage}

    def _continuation(self, body, prompt):
        hf = self.hf
        start = max((at for at, token in enumerate(prompt) if token == hf.bos_token_id), default=0)
        so_far = b"".join(map(self._bytes, prompt[start:])).removeprefix(b"assistant\n").removeprefix(b"<think>\n")
        options = [text.encode()[len(so_far) :] for text in self.solutions if text.encode().startswith(so_far)] or [b""]
        rest = Random(body.get("seed")).choice(options) if body.get("temperature") else options[0]
        whole = rest.lstrip(bytes(range(0x80, 0xC0)))
        lone = {self._bytes(token): token for token in range(256)} if whole != rest else {}
        return [
            *(lone[bytes([byte])] for byte in rest.removesuffix(whole)),
            *hf.encode(whole.decode()),
            hf.eos_token_id,
        ]

    def _complete(self, body, prompt):
        hf, stop = self.hf, body.get("stop", [None])[0]
        # As in vLLM. If the prompt ends inside a character, the first text that the stream gives has all the prompt.
        stream = DecodeStream(ids=prompt if self.dialect == "vllm" else [], skip_special_tokens=True)
        ids, text, matched = [], "", False
        for token in self._continuation(body, prompt)[: 0 if self.is_full else body["max_tokens"]]:
            ids.append(token)
            text += stream.step(hf.backend_tokenizer, token) or ""
            if matched := stop and stop in text:
                break
        text = text if self.dialect == "vllm" else hf.decode(ids, skip_special_tokens=True)
        reason = "stop" if matched or hf.eos_token_id in ids else "length"
        choice = {"text": text.partition(stop)[0] if matched else text, "finish_reason": reason}
        scale = (self.dialect == "sglang" and body.get("temperature")) or 1
        total = math.log(sum(math.exp(logprob / scale) for logprob in _LOGPROBS.values()))
        ranked = sorted(((token, logprob / scale - total) for token, logprob in _LOGPROBS.items()), key=lambda x: -x[1])
        top, logprob = dict(ranked[: body.get("logprobs") or 0]), ranked[0][1]
        given = {"token_logprobs": [logprob] * len(ids), "top_logprobs": [top] * len(ids)}
        choice["logprobs"] = given if self.logprobs else None
        document = {"model": self.name, "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}
        if self.dialect == "vllm":
            choice |= {"token_ids": ids, "prompt_token_ids": prompt, "stop_reason": stop if matched else None}
        elif self.dialect == "sglang":  # as before it gave token ids
            choice["matched_stop"] = stop if matched else hf.eos_token_id
            document |= {"model": body["model"], "metadata": {"weight_version": self.weight_version}}
        elif self.dialect == "llamacpp":
            tops = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
            listed = [token for token in ids[: len(ids) - bool(matched)] if hf.decode([token]) != "\ufffd"]
            entries = [{"id": token, "logprob": logprob, "top_logprobs": tops} for token in listed]
            choice["logprobs"] = {"content": entries} if entries else None
        return document | {"choices": [choice]}


@contextmanager
def mock_server(*arguments, **options):
    mock, lock = Mock(*arguments, **options), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            with lock:
                mock.running += 1
                mock.most_running = max(mock.most_running, mock.running)
            time.sleep(mock.pause)
            with lock:
                status, document = mock.answer(body, self.headers.get("Authorization"))
                mock.running -= 1
                truncated = bool(body and mock.truncations)
                mock.truncations -= truncated
            self.send_response(status)
            if status == 503 and mock.retry_after:
                self.send_header("Retry-After", mock.retry_after)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode()[: 30 if truncated else None])

        def do_POST(self):
            self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        mock.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield mock
        finally:
            server.shutdown()
