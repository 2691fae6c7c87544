"""`search`: whole searches, against the usual loop of a generator and a reward model with no KV cache."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import transformers

from branchwise.engine.benchmark.config import OURS, Measurement, best_settings, now, spread
from branchwise.engine.benchmark.systems.base import Peer
from branchwise.engine.benchmark.systems.hf import load_hf, reread
from branchwise.engine.benchmark.systems.peers import open_peers
from branchwise.engine.benchmark.workloads.beam_searches import Searched, Searches
from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.models.decoder import Decoder
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.search.algorithms import Greedy
from branchwise.engine.search.result import Usage
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.verifiers.reward_model import RewardModel

_ALONE = "one problem at a time"


def measure_searching(
    searches: Searches, model: ModelConfig, reward_model: ModelConfig, progress: Progress = no_progress
) -> list[Measurement]:
    """Has the peers replay the trees that Branchwise grew, one problem at a time, as the usual loop does.

    Branchwise runs all the problems together in every round. The slower systems run each problem in one round only.
    """
    config, engine, count = searches.config, searches.engine, len(searches.questions)
    replace(searches, questions=searches.questions[:1]).run()  # warm-up
    path = min(engine.prompt.max_tokens, config.depth * engine.prompt.max_step_tokens)
    room = max(len(engine.encode(question)) for question in searches.questions) + 2 * config.width * path
    together, seconds, computed = [], defaultdict[object, float](float), Counter[object]()
    with open_peers(model, searches.sampling, config, 2 * config.width, room) as systems:
        peers = [system for system in systems if isinstance(system, Peer)]
        backbone = load_hf(reward_model, transformers.AutoModel, config)
        for peer in peers:
            peer.prefill(engine.encode(searches.questions[-1]))  # warm-up
            peer.decode(config.width, 2)
        progress(0, count)
        for repeat in range(config.repeats):
            start = now()
            trees = searches.run()
            together.append(now() - start)
            for index in range(count * repeat // config.repeats, count * (repeat + 1) // config.repeats):
                _cache_only_the_examples(searches)
                turns: dict[object, Callable[[], int]] = {
                    peer: partial(peer.regrow, trees[index].levels) for peer in peers
                }
                turns[_ALONE] = partial(_alone, searches, index)
                if peers:  # scoring is the same for all peers, so it is timed once
                    turns[backbone] = partial(_reread, backbone, searches, trees[index])
                for system, turn in turns.items():
                    start = now()
                    computed[system] += turn()
                    seconds[system] += now() - start
                progress(index + 1, count)

    usage, generator = sum((tree.usage for tree in trees), Usage()), engine.generator
    shared = {"problems": count, "generated_tokens": usage.generated_tokens}
    ours = {**shared, "scored_tokens": usage.scored_tokens, "scoring_bits": _decoder(searches.verifier).weight_bits}
    figures = {**spread("seconds", together), "computed_tokens": sum(tree.computed for tree in trees)}
    alone = {"seconds": seconds[_ALONE], "computed_tokens": computed[_ALONE]}
    theirs = []
    for peer in peers:
        total = seconds[peer] + seconds[backbone]
        found = {**shared, "seconds": total, "speedup": total / statistics.median(together)}
        found |= {"computed_tokens": computed[peer], "scored_tokens": computed[backbone]}
        found |= {"scoring_seconds": seconds[backbone], "scoring_bits": 8 * backbone.dtype.itemsize}
        theirs.append(Measurement(peer.name, config.width, peer.weight_bits, found, peer.setting))
    return [
        Measurement(OURS, config.width, generator.weight_bits, ours | figures),
        Measurement(OURS, config.width, generator.weight_bits, ours | alone, _ALONE),
        *best_settings(theirs, lambda found: found["seconds"]),
    ]


def _cache_only_the_examples(searches: Searches) -> None:
    """Leaves only the few-shot examples cached, as in llama.cpp, so that no steps remain from the batched run."""
    searches.engine.generator.runtime.clear()
    searches.verifier.forget()
    searches.engine.solve("?", Strategy(Greedy(), None, budget=1))


def _alone(searches: Searches, index: int) -> int:
    return replace(searches, questions=[searches.questions[index]]).run(cold=False)[0].computed


def _reread(backbone: Any, searches: Searches, tree: Searched) -> int:
    """Runs each scored candidate through the reward model in full. Returns the number of tokens."""
    question, tokens = tree.root.text.strip(), 0
    for level in tree.levels:
        steps = [[step.text.strip() for step in node.steps()] for node in level if node.score is not None]
        reread(backbone, texts := [searches.verifier.encode(question, each) for each in steps])
        tokens += sum(map(len, texts))
    return tokens


def _decoder(verifier: RewardModel) -> Decoder:
    assert isinstance(verifier.runtime.executor, ModelExecutor)
    return verifier.runtime.executor.decoder
