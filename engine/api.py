"""The names that `branchwise.engine` offers."""

from branchwise.engine.calls import Conversation, split_calls
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.algorithms import (
    DVTS,
    MCTS,
    Adaptive,
    Beam,
    BestFirst,
    BestOfN,
    DeepConf,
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
from branchwise.engine.tasks.api import Auto, Calls, Choice, Code, Cue, Label, Math, Task, Text
from branchwise.engine.verifiers.judge import Judge
from branchwise.engine.verifiers.loader import VerifierConfig, load_verifier
from branchwise.engine.verifiers.product import Product
from branchwise.engine.verifiers.public_tests import PublicTests

__all__ = [
    "DVTS",
    "MCTS",
    "Adaptive",
    "Auto",
    "Beam",
    "BestFirst",
    "BestOfN",
    "Calls",
    "Choice",
    "Code",
    "Confidence",
    "Conversation",
    "Cue",
    "DeepConf",
    "EarlyStop",
    "Engine",
    "Example",
    "Greedy",
    "InputError",
    "Judge",
    "KVConfig",
    "Label",
    "Math",
    "ModelConfig",
    "Node",
    "ParticleFilter",
    "Problem",
    "Product",
    "Prompt",
    "PublicTests",
    "Rebase",
    "Result",
    "Sampling",
    "Step",
    "Stop",
    "Strategy",
    "Task",
    "Text",
    "TooLongError",
    "Tree",
    "Usage",
    "Verifier",
    "VerifierConfig",
    "load_verifier",
    "split_calls",
]
