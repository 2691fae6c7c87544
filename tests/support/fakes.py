"""An executor with no tensors, which checks every slot that it reads, and an engine that writes given solutions."""

from concurrent.futures import Future
from itertools import islice, takewhile
from random import Random

from branchwise.engine.engine import Engine
from branchwise.engine.generators.local import LocalGenerator
from branchwise.engine.kv import TreeCache, Write
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.requests import Executor
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.runtime.speculation import Drafter
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.verifier import Verifier

END, TURN = 256, 257


class CheckingExecutor(Executor):
    """A slot holds the whole prefix that it was computed from, and so does a state."""

    def __init__(self, page_size, choose):
        self.page_size, self.choose = page_size, choose
        self.slots, self.sampled, self.batches, self.staged = {}, 0, [], {}

    def forward(self, plan):
        tokens = iter([self.drawn[~token] if token < 0 else token for token in plan.tokens])
        writes = [
            Write(list(islice(tokens, size)), end - size, request.branch.pages, None)
            for request, end, size in zip(plan.requests, plan.ends, plan.sizes, strict=True)
        ]
        self.batches.append(len(writes))
        copies = [(*copy, offset) for copy in plan.copies for offset in range(self.page_size)]
        self.slots |= {(target, offset): self.slots.get((source, offset)) for source, target, offset in copies}
        for load in plan.loads:
            for index, page in enumerate(load.pages, load.first):
                self.slots |= {(page, offset): kv for offset, kv in enumerate(self.staged[load.fetch][index])}
        written = {}
        for write in writes:
            for position, token in enumerate(write.tokens, write.start):
                assert self._slot(write, position) not in written, "two rows write one slot"
                written[self._slot(write, position)] = (write, position, token)
        for slot, (write, position, token) in sorted(written.items(), key=lambda item: item[1][1]):
            self.slots[slot] = (*(self.slots[self._slot(write, position - 1)] if position else ()), token)
        return [self.read(write.pages, write.start + len(write.tokens)) for write in writes]

    def read(self, pages, length):
        prefixes = [self.slots[pages[at // self.page_size], at % self.page_size] for at in range(length)]
        whole = prefixes[-1] if prefixes else ()
        assert prefixes == [whole[: at + 1] for at in range(length)], "a slot holds another branch's KV"
        return whole

    def sample(self, states, keys, samplings):
        self.sampled += len(states)
        draws = zip(states, keys, samplings, strict=True)
        self.drawn = [self.choose(state, key if sampling.temperature else None) for state, key, sampling in draws]
        return lambda: (self.drawn, [-0.5] * len(states), ())

    def _slot(self, write, position):
        return write.pages[position // self.page_size], position % self.page_size


class SlowTier:
    """The mover of a `CheckingExecutor`. A fetch ends only when it is told to `arrive`."""

    def __init__(self, executor):
        self.executor, self.pages, self.fetches = executor, {}, {}

    def save(self, pages, share):
        for key, page in pages.items():
            self.pages.setdefault(key, [self.executor.slots.get((page, at)) for at in range(self.executor.page_size)])

    def fetch(self, number, keys):
        self.fetches[number] = keys, Future()
        return self.fetches[number][1]

    def arrive(self, number, most=None):
        keys, found = self.fetches.pop(number)
        self.executor.staged[number] = [self.pages[key] for key in takewhile(self.pages.__contains__, keys[:most])]
        found.set_result(len(self.executor.staged[number]))

    def drop(self, number):
        self.fetches.pop(number, None)
        self.executor.staged.pop(number, None)


class ByteCodec:
    end_tokens = frozenset({END})

    def encode(self, text):
        return list(text.encode())

    encode_own = encode_more = encode_reply = encode

    def thinks(self, system):
        return True

    def encode_chat(self, messages, arguments=None, tools=()):
        return [*"".join(message["content"] for message in messages).encode(), TURN]

    def token_bytes(self, token):
        return bytes([token]) if token < END else b""


def scripted_engine(solutions, pages=4096, context=4096, batch_tokens=64, drafts=0, fair=False, **prompt):
    """Its model writes one of `solutions`, a byte at a time. At temperature 0 it writes the first."""
    scripts = [(*text.encode(), END) for text in solutions]

    def choose(state, key):
        so_far = state[state.index(TURN) + 1 :]
        options = [script[len(so_far)] for script in scripts if script[: len(so_far)] == so_far and script != so_far]
        options = options or [END]  # after a wrong draft
        return options[0] if key is None else Random(key).choice(options)

    cache = TreeCache(pages, 4)
    drafter = Drafter(cache, drafts) if drafts else None
    runtime = Runtime(CheckingExecutor(4, choose), cache, batch_tokens, drafter=drafter, fair=fair)
    shape = {"parameters": 1000, "layers": 1, "kv_heads": (1,), "weight_bits": 16}
    generator = LocalGenerator(LoadedModel("scripted", "scripted", runtime, ByteCodec(), context, **shape))
    return Engine(generator, Prompt(**{"max_step_tokens": 24, "max_tokens": 96, "cue": False, **prompt}))


class Rule(Verifier):
    """Scores a step by a function of its node."""

    def __init__(self, rule, aggregation="last"):
        self.rule, self.aggregation = rule, aggregation

    async def score(self, node):
        return self.rule(node) if node.is_step else None
