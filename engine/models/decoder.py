"""What the runtime asks of a model's layers: one pass over packed rows and paged KV."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.engine.models.linear import Projections
from branchwise.kernels.plan import AttentionPlan


class Stage(NamedTuple):
    """The layers that a decoder runs, by index."""

    layers: Sequence[int]
    last: bool  # it ends with the model's final norm


class Decoder(ABC):
    """A model's backbone, or one rank's shard of one pipeline stage of it."""

    kv_shape: KVShape
    heads: int  # the most query heads of any layer
    width: int  # of the final hidden states
    stream_width: int  # of the residual stream

    def __init__(self, source: Projections, stage: Stage) -> None:
        self.stage = stage
        self.device, self.dtype, self.backend, self._sizes = source.device, source.dtype, source.backend, source.sizes

    @property
    def projection_bytes(self) -> int:
        """The memory that the layers' matrices take."""
        return sum(nbytes for _, nbytes in self._sizes)

    @property
    def weight_bits(self) -> int:
        """The bits per weight of the largest matrix in memory, excluding scales and padding."""
        weights, nbytes = max(self._sizes)
        return 1 << (8 * nbytes // weights).bit_length() - 1

    def capturable(self, store: KVStore) -> bool:
        return self.backend.capturable(self.heads, *store.keys.shape[2:])

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        store: KVStore,
        taps: Sequence[int] = (),
        stream: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Stores the rows' KV. Returns their final hidden states, and their residual stream after each tapped layer.

        Taps number the model's layers from 1, and those outside the stage are left out. A stage after the first takes
        the residual `stream`, which it may overwrite, and a stage before the last returns it.
        """
