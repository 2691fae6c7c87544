"""What a gateway serves, and within what limits."""

from dataclasses import dataclass

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.marks import Decisive, Neutral
from branchwise.engine.workers.config import Launch

ANY_MODEL = "branchwise"  # a model alias that stays valid when the generator changes


@dataclass(frozen=True)
class ServeConfig:
    """`conf/config.yaml` says what each field means."""

    host: Neutral[str]
    port: Neutral[int]
    allow_no_key: Neutral[bool]
    queue: Neutral[int]
    deadline: Neutral[float]
    max_budget: Decisive[int]
    efforts: Decisive[dict[str, float]]
    keep_temperature: Decisive[bool] = False
    hang_seconds: Neutral[float] = 120
    record: Neutral[bool] = False
    record_path: Neutral[str | None] = None
    record_mb: Neutral[float] = 1024
    allowed_hosts: Neutral[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        require_positive("serve", deadline=self.deadline, max_budget=self.max_budget)
        require_positive("serve", hang_seconds=self.hang_seconds, record_mb=self.record_mb)
        require_positive("serve.efforts", **self.efforts)
        if not 0 < self.port < 2**16:
            raise InputError(f"serve.port must be from 1 to 65535, not {self.port}.")
        if self.queue < 0:
            raise InputError(f"serve.queue must be 0 or more, not {self.queue}.")

    def admit(self, budget: int) -> None:
        if budget > self.max_budget:
            raise InputError(f"budget={budget} is over serve.max_budget. Raise that, or lower the budget.")

    @property
    def url(self) -> str:
        """The base URL at which this machine reaches the gateway."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"


@dataclass(frozen=True)
class DeployConfig:
    canaries: int
    min_accuracy: float
    summary_seconds: float
    on_promotion: bool
    start_seconds: float = 1800
    max_canaries: int = 256

    def __post_init__(self) -> None:
        require_positive("deploy", canaries=self.canaries, summary_seconds=self.summary_seconds)
        require_positive("deploy", start_seconds=self.start_seconds, max_canaries=self.max_canaries)
        if not 0 <= self.min_accuracy <= 1:
            raise InputError(f"deploy.min_accuracy must be from 0 to 1, not {self.min_accuracy}.")


@dataclass(frozen=True)
class Release:
    """One version of what is served."""

    digest: str  # of everything that decides an answer
    model: str
    task: str | None  # its `_target_`
    generator: str  # a digest: releases with the same one share their generator processes
    verifier: str  # its uri or kind
    replicas: int
    scorers: int  # verifier worker processes. With 0, the verifier runs in the generator's process
    budget: int
    concurrency: int
    serve: ServeConfig
    launch: Launch
