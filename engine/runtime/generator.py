"""A language model, as searches see it: loaded here, or behind a server."""

from dataclasses import dataclass

from branchwise.engine.errors import InputError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.server import Server
from branchwise.engine.runtime.runtime import Runtime


@dataclass(frozen=True)
class Generator:
    name: str
    fingerprint: str  # a sample of the weights, by which a head knows its generator. Or a server's word for them
    backend: Runtime | Server
    tokenizer: Tokenizer
    context: int
    # A server has none of these four.
    parameters: int = 0
    layers: int = 0
    kv_heads: tuple[int, ...] = ()  # on each rank
    weight_bits: int = 0
    identity: str = ""  # of all its files, by `identify`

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
