"""The names that `branchwise.engine` offers."""

from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.prm.loading import VerifierConfig, load_verifier
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.jobs import Sampling
from branchwise.engine.runtime.loading import ModelConfig
from branchwise.engine.search.algorithms import (
    DVTS,
    MCTS,
    Adaptive,
    Beam,
    BestFirst,
    BestOfN,
    EarlyStop,
    Greedy,
    ParticleFilter,
    Rebase,
)
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.prompt import Example, Prompt
from branchwise.engine.search.result import Result, Step, Usage
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.verifier import Confidence, Verifier

__all__ = [
    "DVTS",
    "MCTS",
    "Adaptive",
    "Beam",
    "BestFirst",
    "BestOfN",
    "Confidence",
    "EarlyStop",
    "Engine",
    "Example",
    "Greedy",
    "InputError",
    "KVConfig",
    "ModelConfig",
    "Node",
    "ParticleFilter",
    "Problem",
    "Prompt",
    "Rebase",
    "Result",
    "Sampling",
    "Step",
    "Stop",
    "Strategy",
    "TooLongError",
    "Tree",
    "Usage",
    "Verifier",
    "VerifierConfig",
    "load_verifier",
]
