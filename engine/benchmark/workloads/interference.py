"""`interference`: how long a small request takes at a gateway, alone and beside each kind of huge one."""

import asyncio
import os
import time
from random import Random
from typing import Any

import httpx

from branchwise.engine.benchmark.config import OURS, BenchConfig, Measurement, spread
from branchwise.engine.concurrency import Progress
from branchwise.engine.credentials import KEY_VARIABLE
from branchwise.engine.errors import InputError

_HEAD_START = 0.02  # seconds, for the huge request to arrive first


async def measure_interference(url: str, question: str, config: BenchConfig, progress: Progress) -> list[Measurement]:
    """A round's figure is its slowest small request. Each huge one is new text, so that no cache has it."""
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=None) as http:

        async def timed(route: str, body: dict[str, Any], status: int = 200) -> float:
            started, reply = time.perf_counter(), await http.post(route, json=body)
            if reply.status_code != status:
                raise InputError(f"A request got {reply.status_code}, and {status} was expected: {reply.text:.300}")
            return time.perf_counter() - started

        async def small() -> float:
            return await timed("chat/completions", _chat(question))

        await small()
        rounds: dict[str, list[tuple[float, float, float]]] = {}
        for number in range(config.repeats):
            progress(number, config.repeats)
            for case, request in _huge_requests(Random(number), config.long_prompt_tokens).items():
                alone, huge = await small(), asyncio.create_task(timed(*request))
                await asyncio.sleep(_HEAD_START)
                beside = [await small()]
                while not huge.done():
                    await asyncio.sleep(Random(len(beside)).uniform(0, alone))
                    beside.append(await small())
                rounds.setdefault(case, []).append((alone, max(beside), await huge))
    rows = []
    for case, figures in rounds.items():
        alone_seconds, beside_seconds, huge_seconds = zip(*figures, strict=True)
        found = spread("alone_seconds", alone_seconds) | spread("beside_seconds", beside_seconds)
        found |= spread("slowdown", [second / first for first, second, _ in figures]) | spread("seconds", huge_seconds)
        rows.append(Measurement(OURS, 1, 0, found, case))
    return rows


def _huge_requests(random: Random, tokens: int) -> dict[str, tuple[str, dict[str, Any], int]]:
    def digits(length: int) -> str:
        """Most tokenizers make a token of each."""
        return "".join(random.choices("0123456789", k=length))

    return {
        "long prompt": ("chat/completions", _chat(digits(tokens)), 200),
        "1 MiB prompt": ("chat/completions", _chat(digits(2**20 - 256)), 400),
        "1,000 steps to score": ("score", {"question": "1", "steps": [digits(200) for _ in range(1000)]}, 400),
    }


def _chat(question: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}]}
