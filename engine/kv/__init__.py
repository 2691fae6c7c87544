"""The paged tree KV cache. The bookkeeping exported here imports no torch; the tensors are in `kv.store`."""

from branchwise.engine.kv.branch import Branch
from branchwise.engine.kv.cache import TreeCache, Write

__all__ = ["Branch", "TreeCache", "Write"]
