"""Pools of scripted models."""

from dataclasses import replace

from branchwise.engine import Greedy, Math, Problem, Strategy, Verifier
from branchwise.engine.concurrency import map_locally
from branchwise.engine.tuning.pool import Pool, Setup
from branchwise.engine.tuning.sampler import Sampler
from support.fakes import Rule, scripted_engine

KNOWS_SEVEN = Rule(lambda node: 0.9 if "7" in node.text else 0.2)


class KnowsCopies(Verifier):
    """Trusts a reply that repeats the last word of its question."""

    async def score(self, node):
        return 0.9 if node.root.text.endswith(f" {node.response}") else 0.1


def problems_with(answers):
    return [Problem(str(at), f"question {at}", answer) for at, answer in enumerate(answers)]


def scripted_pool(folder, name, solutions, problems, verifier=None, parameters=1000, **prompt):
    """Its greedy solution is the first. `pool.sampled` lists the tokens of each search that has really run."""
    engine, strategy = scripted_engine(solutions, **prompt), Strategy(Greedy(), verifier, 96, task=Math())
    engine.generator.parameters, sampled = parameters, []

    def sample_all(items, done):
        def count(at, worker, entry):
            sampled.append(sum(len(each["tokens"]) + each["cue_tokens"] for each in entry["sampled"]["solutions"]))
            done(at, worker, entry)

        map_locally(Sampler(engine, strategy).sample, 8, items, count)

    verifiers = ("given",) if verifier else ()
    setup = Setup(name, name, engine.prompt, replace(strategy, verifier=None), sample_all, verifiers, "a rule")
    pool = Pool(setup, problems, folder / name)
    pool.engine, pool.sampled = engine, sampled
    return pool
