"""A real gateway, and what the tests ask of it."""

import asyncio
import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from subprocess import Popen

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.processes import processes_using, start
from support.waiting import free_port, until

KEY = "sk-test"
TINY_PROMPT = [
    "prompt=small",
    "prompt.system=null",
    "prompt.examples=[]",
    "prompt.max_tokens=20",
    "prompt.max_step_tokens=7",
]
ENDLESS = {"strategy": "best_of_n", "budget": 10**7}


def chat(question="What is 2 + 2?", **fields):
    return {"model": "branchwise", "messages": [{"role": "user", "content": question}], **fields}


@dataclass
class Server:
    home: Path
    port: int
    process: Popen | None = None

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)

    def post(self, body, route="chat/completions"):
        return self.http.post(f"/v1/{route}", json=body)

    def ready(self):
        assert self.process is None or self.process.poll() is None, self.process.communicate()[1]
        with suppress(httpx.TransportError):
            return self.http.get("/ready").status_code == 200

    def metric(self, name, **labels):
        """The sum of its samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"branchwise_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, name, value, **labels):
        until(lambda: self.metric(name, **labels) == value, pause=0.1)

    def workers(self):
        """Oldest first."""
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: (child.create_time(), child.pid))

    async def send(self, body):
        """A request on a connection of its own, which the caller reads or hangs up."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        data = json.dumps(body).encode()
        headers = (
            f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\nConnection: close"
        )
        writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        writer.write(data)
        return reader, writer


@contextmanager
def serving(folder, model, *overrides, **variables):
    home, port = folder / "home", free_port()
    settings = [f"model.name={model}", *TINY_PROMPT, "budget=48", f"serve.port={port}", f"serve.max_budget={10**7}"]
    variables = {"BRANCHWISE_API_KEY": KEY, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")} | variables
    with start(home, "serve", *settings, *overrides, **variables) as process:
        try:
            until((server := Server(home, port, process)).ready, pause=0.3)
            yield server
        finally:
            process.kill()
            until(lambda: not processes_using(home), seconds=30, pause=0.2)  # even so, nothing is left


@contextmanager
def under_load(server):
    """Counts the replies by their status and their verifier."""
    replies, enough = Counter(), threading.Event()

    def keep_asking(lane):
        for seed in count():
            reply = server.post(chat(f"count the lane {lane}", seed=seed))
            yield reply.status_code, reply.json().get("search", {}).get("verifier")
            if enough.wait(0.2):
                return

    with ThreadPoolExecutor(4) as pool:
        lanes = [pool.submit(lambda lane=lane: list(keep_asking(lane))) for lane in range(4)]
        try:
            yield replies
        finally:
            enough.set()
    replies.update(reply for lane in lanes for reply in lane.result())
