"""An algorithm is anything that can be awaited on a `Tree`. It grows the tree; voting is done afterwards."""

from branchwise.engine.search.algorithms.beam import Beam
from branchwise.engine.search.algorithms.mcts import MCTS
from branchwise.engine.search.algorithms.sampling import BestOfN, Greedy

__all__ = ["MCTS", "Beam", "BestOfN", "Greedy"]
