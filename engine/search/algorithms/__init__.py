"""Search algorithms. An algorithm is an async callable that grows a `Tree`; voting happens afterwards."""

from branchwise.engine.search.algorithms.adaptive import Adaptive
from branchwise.engine.search.algorithms.beam import DVTS, Beam
from branchwise.engine.search.algorithms.best_first import BestFirst
from branchwise.engine.search.algorithms.deepconf import DeepConf
from branchwise.engine.search.algorithms.mcts import MCTS
from branchwise.engine.search.algorithms.resampling import ParticleFilter, Rebase
from branchwise.engine.search.algorithms.sampling import BestOfN, EarlyStop, Greedy

__all__ = [
    "DVTS",
    "MCTS",
    "Adaptive",
    "Beam",
    "BestFirst",
    "BestOfN",
    "DeepConf",
    "EarlyStop",
    "Greedy",
    "ParticleFilter",
    "Rebase",
]
