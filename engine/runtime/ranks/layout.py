"""Which rank holds what."""

from dataclasses import dataclass
from itertools import pairwise

from branchwise.engine.errors import InputError, require_positive

_MOST_ABOVE_EVEN = 1.12  # a stage's layers, relative to an even split. The fullest stage limits the KV pool


@dataclass(frozen=True)
class Layout:
    """`stages` ranges of layers, each sharded over `shards` ranks. Ranks are numbered stage by stage."""

    shards: int = 1
    stages: int = 1

    def __post_init__(self) -> None:
        require_positive("", tensor_parallel=self.shards, pipeline_parallel=self.stages)

    @property
    def ranks(self) -> int:
        return self.shards * self.stages

    @property
    def head_rank(self) -> int:
        """The first rank of the last stage, which holds the states, the output head and the sampler."""
        return self.ranks - self.shards

    def check(self, layers: int, kv_heads: int) -> None:
        limits = (
            ("tensor_parallel", self.shards, kv_heads, "KV heads"),
            ("pipeline_parallel", self.stages, layers, "layers"),
        )
        for name, value, most, what in limits:
            if value > most:
                raise InputError(f"{name}={value} is more than the model's {most} {what}. Set it to {most} or less.")

    def layer_ranges(self, layers: int, head_share: float) -> list[range]:
        """Gives the last stage fewer layers, since it also has the output head, which is that share of the work."""
        step = layers / self.stages / max(1 - head_share, 1 / _MOST_ABOVE_EVEN)
        step = min(step, (layers - 1) / max(1, self.stages - 1))
        return [range(*ends) for ends in pairwise([*(round(stage * step) for stage in range(self.stages)), layers])]


ONE_PROCESS = Layout()
