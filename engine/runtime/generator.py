"""A language model, as searches see it: loaded here, or behind a server."""

from dataclasses import dataclass

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.server import Server
from branchwise.engine.runtime.runtime import Runtime


@dataclass(frozen=True)
class Generator:
    name: str
    fingerprint: str  # of the weights, or of what a server says about them
    backend: Runtime | Server
    tokenizer: Tokenizer
    context: int
    # A server has none of the rest.
    parameters: int = 0
    layers: int = 0
    kv_heads: tuple[int, ...] = ()  # on each rank
    weight_bits: int = 0

    @property
    def server(self) -> Server | None:
        return self.backend if isinstance(self.backend, Server) else None

    @property
    def runtime(self) -> Runtime:
        if isinstance(self.backend, Server):
            raise InputError("This needs the model's weights, and with model.url none are loaded. Leave that out.")
        return self.backend

    @property
    def page_size(self) -> int | None:
        return None if self.server else self.runtime.cache.page_size
