"""Where and how worker processes start."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from branchwise.engine.errors import InputError, require_positive

Pins = dict[str, str | None]  # digests of the files that a worker must find whenever it starts


@dataclass(frozen=True)
class ClusterConfig:
    """`conf/config.yaml` says what each field means."""

    kind: Literal["local", "ray"] = "local"
    address: str | None = None
    threads: int | None = None
    wait_seconds: float = 60

    def __post_init__(self) -> None:
        require_positive("cluster", threads=self.threads, wait_seconds=self.wait_seconds)
        if self.address is None:
            return
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", self.address):  # not shown: it may hold a password
            raise InputError(
                "cluster.address must be HOST:PORT of Ray's head. Give a token in RAY_AUTH_TOKEN, not in it."
            )
        if self.kind != "ray":
            raise InputError("cluster.address is for Ray. Set cluster=ray, or leave it out.")


@dataclass(frozen=True)
class Launch:
    """How workers start: `python -m module`, which is then asked to load `config`."""

    module: str
    config: dict[str, Any]
    threads: int
    folder: str  # the working directory
    verifier_socket: str | None = None  # the socket of a spawn server that starts the verifier's workers
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # environment variables that no config may hold
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    pins: Pins = field(default_factory=dict)  # only a gateway's workers have any
    generator_gpus: int = 0  # that Ray reserves for each such worker, if the cluster has any
    verifier_gpus: int = 0

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Launch":
        nested: dict[str, Any] = {"cluster": ClusterConfig(**fields["cluster"])}
        return cls(**fields | nested)
