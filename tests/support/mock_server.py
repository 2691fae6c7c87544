"""A `/v1/completions` on loopback that writes given solutions, in the dialect of one kind of server."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

DIALECTS = "vllm", "sglang", "llamacpp", "plain"


class Mock:
    def __init__(self, hf, name, solutions, dialect, key=None, logprobs=True):
        self.hf, self.name, self.dialect, self.key, self.logprobs = hf, name, dialect, key, logprobs
        self.solutions, self.bodies, self.failures = solutions, [], 0
        self.running = self.most_running = self.pause = 0

    def answer(self, body, authorization):
        if self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": f"{authorization} is wrong"}
        if body is None:
            return 200, {"data": [{"id": self.name, "owned_by": self.dialect, "max_model_len": 512}]}
        self.bodies.append(body)
        if self.failures:
            self.failures -= 1
            return 503, {"error": f"Busy, {authorization}"}
        if self.dialect == "vllm" and body["model"] != self.name:
            return 404, {"error": "No such model"}
        if self.dialect == "plain" and not isinstance(body["prompt"], str):
            return 422, {"error": "prompt must be text"}
        return 200, self._complete(body)

    def _complete(self, body):
        hf, prompt, stop = self.hf, body["prompt"], body.get("stop", [None])[0]
        prompt = [hf.bos_token_id, *hf.encode(prompt)] if isinstance(prompt, str) else prompt
        so_far = hf.decode(prompt).rpartition("<|start|>")[2].removeprefix("assistant\n").removeprefix("<think>\n")
        options = [text[len(so_far) :] for text in self.solutions if text.startswith(so_far)] or [""]
        rest = Random(body.get("seed")).choice(options) if body.get("temperature") else options[0]
        ids = []
        for token in [*hf.encode(rest), hf.eos_token_id][: body["max_tokens"]]:
            ids.append(token)
            if matched := stop and stop in hf.decode(ids, skip_special_tokens=True):
                break
        text = hf.decode(ids, skip_special_tokens=True)
        reason = "stop" if matched or ids[-1] == hf.eos_token_id else "length"
        choice = {"text": text.partition(stop)[0] if matched else text, "finish_reason": reason}
        top = {"Yes": -1.0, " yes": -1.0, "No": -1.0}
        choice["logprobs"] = {"token_logprobs": [-0.5] * len(ids), "top_logprobs": [top]} if self.logprobs else None
        if self.dialect == "vllm":
            choice |= {"token_ids": ids, "stop_reason": stop if matched else None}
        elif self.dialect == "sglang":  # as before it gave token ids
            choice["matched_stop"] = stop if matched else hf.eos_token_id
        elif self.dialect == "llamacpp":
            tops = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
            listed = [token for token in ids[: len(ids) - bool(matched)] if hf.decode([token]) != "\ufffd"]
            entries = [{"id": token, "logprob": -0.5, "top_logprobs": tops} for token in listed]
            choice["logprobs"] = {"content": entries} if entries else None
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        return {"model": self.name, "choices": [choice], "usage": usage}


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
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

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
