"""`search`: whole searches, beside the usual loop of a generator and a reward model that rereads."""

import statistics
from collections import defaultdict
from dataclasses import replace

import transformers

from branchwise.engine.benchmark.config import OURS, Measurement, best_settings, now, spread
from branchwise.engine.benchmark.searches import Searched, Searches
from branchwise.engine.benchmark.stock import load_stock, reread
from branchwise.engine.benchmark.systems import Peer, open_peers
from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.runtime.loading import ModelConfig
from branchwise.engine.search.result import Usage


def measure_searching(
    searches: Searches, model: ModelConfig, reward_model: ModelConfig, progress: Progress = no_progress
) -> list[Measurement]:
    """The peers grow the trees that we grew, so that all do equal work.

    We run all the problems in each round. The peers are slow, so they take each problem once, a share in each round.
    """
    config, prompt, count = searches.config, searches.engine.prompt, len(searches.questions)
    replace(searches, questions=searches.questions[:1]).run()  # warms up
    longest = max(len(searches.engine.encode(question)) for question in searches.questions)
    room = longest + config.width * (prompt.max_tokens + prompt.max_step_tokens)
    ours, generating, scoring, reread_tokens = [], defaultdict[Peer, float](float), 0.0, 0
    with open_peers(model, searches.sampling, config, 2 * config.width, room) as peers:
        backbone = load_stock(reward_model, transformers.AutoModel, config) if peers else None
        for peer in peers:
            peer.prefill(searches.engine.encode(searches.questions[-1]))  # warms up
            peer.decode(config.width, 2)
        progress(0, count)
        for repeat in range(config.repeats):
            start = now()
            trees = searches.run()
            ours.append(now() - start)
            for index in range(count * repeat // config.repeats, count * (repeat + 1) // config.repeats):
                for peer in peers:
                    start = now()
                    peer.regrow(trees[index].levels)
                    generating[peer] += now() - start
                if peers:  # the same for all of them, so it is timed once
                    start = now()
                    for candidates in _candidates(searches, trees[index]):
                        reread(backbone, candidates)
                        reread_tokens += sum(map(len, candidates))
                    scoring += now() - start
                progress(index + 1, count)

    usage = sum((tree.usage for tree in trees), Usage())
    figures = {**spread("seconds", ours), "generated_tokens": usage.generated_tokens}
    figures |= {"scored_tokens": usage.scored_tokens, "cached_tokens": usage.cached_tokens}
    rows = [Measurement(OURS, config.width, searches.engine.generator.weight_bits, figures)]
    for peer in peers:
        seconds = generating[peer] + scoring
        figures = {"seconds": seconds, "scoring_seconds": scoring, "speedup": seconds / statistics.median(ours)}
        figures |= {"generated_tokens": usage.generated_tokens, "scored_tokens": reread_tokens}
        rows.append(Measurement(peer.name, config.width, peer.weight_bits, figures, peer.setting))
    return best_settings(rows, lambda figures: figures["seconds"])


def _candidates(searches: Searches, tree: Searched) -> list[list[list[int]]]:
    """The reward model's input for each node that it scored, by depth."""
    question, encode = tree.root.text.strip(), searches.verifier.encode
    scored = [[node for node in level if node.score is not None] for level in tree.levels]
    return [[encode(question, [step.text.strip() for step in node.steps()]) for node in level] for level in scored]
