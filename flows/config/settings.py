"""The whole config as frozen dataclasses, which is all that a flow sees of it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from branchwise.engine.benchmark.config import BenchConfig, Workload
from branchwise.engine.capacity import PlanConfig
from branchwise.engine.credentials import KEY_VARIABLE, require_plain_url
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.marks import Decisive, Loaded, Neutral
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.ranks.layout import Layout
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.generator import Capability
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Algorithm
from branchwise.engine.search.verifier import Confidence, Verifier
from branchwise.engine.serving.config import DeployConfig, ServeConfig
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.gate import GateConfig
from branchwise.engine.verifiers.labels.methods import Labelling
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.workers.config import ClusterConfig
from branchwise.engine.workers.ray.client import require_ray
from branchwise.flows.config.cascade import CascadeSettings
from branchwise.flows.config.completion import completed
from branchwise.flows.config.plugins import instantiate, locate
from branchwise.flows.config.reference import short_name
from branchwise.flows.config.schedule import ScheduleConfig
from branchwise.flows.config.task import make_task
from branchwise.flows.config.tune import TuneSettings
from branchwise.flows.config.validation import validate
from branchwise.flows.config.verifier import VerifierKind, VerifierSettings

MAX_CONCURRENCY = 4096
MAX_REPLICAS = 256


@dataclass(frozen=True)
class LabelSettings(Labelling):
    path: Decisive[str | None] = None
    test: Neutral[tuple[str, ...]] = ()  # read after training
    judge: Decisive[dict[str, Any] | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.method == "judge") != bool(self.judge and self.judge.get("uri")):
            raise InputError("labels.method=judge goes with labels.judge={uri:MODEL}, a stronger model. Set both.")

    @property
    def judge_section(self) -> VerifierSettings | None:
        return validate(VerifierSettings, {**self.judge, "kind": "judge"}, "labels.judge") if self.judge else None


@dataclass(frozen=True)
class RegistrySettings:
    name: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w .-]{0,199}", self.name):
            raise InputError(f"registry.name takes letters, digits, spaces, '.', '_' and '-', not {self.name!r}.")


@dataclass(frozen=True)
class PipelineSettings:
    verifiers: tuple[VerifierKind, ...]
    quantize: bool
    deploy: bool


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """All that one search depends on. `conf/config.yaml` says what each field means."""

    model: Loaded[ModelConfig]
    kv: Loaded[KVConfig]
    tensor_parallel: Loaded[Neutral[int]]
    pipeline_parallel: Loaded[Neutral[int]] = 1
    prompt: Decisive[Prompt]
    sampling: Decisive[Sampling]
    search: Decisive[dict[str, Any]]
    verifier: VerifierSettings
    task: Decisive[dict[str, Any]] = field(default_factory=dict)
    grader: Decisive[dict[str, Any]]
    budget: Decisive[int]
    seed: Decisive[int]
    vote: Decisive[str]
    aggregation: Decisive[str | None]
    cascade: Decisive[CascadeSettings] = field(default_factory=CascadeSettings)


@dataclass(frozen=True, kw_only=True)
class Settings(SearchSettings):
    """Adds the problems, where a command runs and writes, and each command's own section."""

    data: Decisive[DataConfig]
    url: Decisive[str | None]
    concurrency: Neutral[int]
    reuse: Neutral[bool]
    replicas: Neutral[int | None]
    cluster: Loaded[Neutral[ClusterConfig]]
    output: Neutral[str | None]
    experiment: Neutral[str | None]
    run_name: Neutral[str | None]
    tags: Neutral[dict[str, str | bool]]
    decided: Neutral[str | None] = None
    labels: LabelSettings
    train: TrainConfig
    gate: GateConfig
    registry: Decisive[RegistrySettings]
    pipeline: Decisive[PipelineSettings]
    schedule: Neutral[ScheduleConfig]
    serve: Neutral[ServeConfig]  # for a run. Its own marks say what changes a served answer
    deploy: Neutral[DeployConfig]
    workload: Decisive[Workload]
    bench: Decisive[BenchConfig]
    plan: Neutral[PlanConfig]
    choose: Neutral[Limits] = field(default_factory=Limits)
    tune: Decisive[TuneSettings] = field(default_factory=TuneSettings)

    def __post_init__(self) -> None:
        require_positive("", concurrency=self.concurrency)
        require_positive("", tensor_parallel=self.tensor_parallel, pipeline_parallel=self.pipeline_parallel)
        require_plain_url("url", self.url, KEY_VARIABLE)
        if self.concurrency > MAX_CONCURRENCY:
            raise InputError(f"concurrency can be at most {MAX_CONCURRENCY}, not {self.concurrency}.")
        if self.replicas is not None and not 1 <= self.replicas <= MAX_REPLICAS:
            raise InputError(f"replicas must be from 1 to {MAX_REPLICAS}, not {self.replicas}.")
        if self.model.url and "head" in (each.kind for each in (self.verifier, *self.verifier.factors)):
            raise Capability.WEIGHTS.refusal("A head")
        if self.cluster.kind == "ray":
            require_ray()
            for own in (self.model, self.verifier):
                if own.devices.startswith("cuda:"):
                    raise InputError(
                        f"Ray chooses the GPUs, so {own.section}.devices cannot be {own.devices}. Set it to cuda."
                    )

    @classmethod
    def parse(cls, config: Mapping[str, Any], command: str = "evaluate") -> "Settings":
        """Makes the settings from a composed config, after filling in what it leaves open for `command`."""
        settings = validate(cls, completed(config, command))
        verifier = settings.verifier
        settings.strategy(None if verifier.kind == "none" else Confidence())  # finds a wrong `_target_` or option now
        for own in verifier.own_sections:
            locate("verifier", own["_target_"])
        return settings

    @property
    def stages(self) -> "dict[str, Settings]":
        """Returns each stage of the cascade, as it would run alone."""
        shared: dict[str, Any] = asdict(self) | {"cascade": {}}
        return {name: Settings.parse(shared | (stage.sections or {})) for name, stage in self.cascade.stages.items()}

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor_parallel, self.pipeline_parallel)

    @property
    def pooled(self) -> bool:
        """Whether evaluation and labelling are done by workers."""
        return self.cluster.kind == "ray" or (self.replicas or 1) > 1

    @property
    def algorithm(self) -> Algorithm:
        return instantiate("search", self.search, arguments=1, asynchronous=True)

    @property
    def active_task(self) -> Task:
        return make_task(self.task, self.grader, self.vote)

    @property
    def search_name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.search["_target_"].rpartition(".")[2]).lower()

    @property
    def model_name(self) -> str:
        return short_name(self.model.name)

    @property
    def registered_name(self) -> str:
        return self.registry.name or f"{self.model_name}-{self.verifier.kind}"

    def for_serving(self) -> "Settings":
        """Makes searches take turns, in the generator and in the verifier."""
        return replace(self.with_verifier(fair=True), model=replace(self.model, fair=True))

    def with_verifier(self, **changes: Any) -> "Settings":
        return replace(self, verifier=replace(self.verifier, **changes))

    def strategy(self, verifier: Verifier | None) -> Strategy:
        voting = self.vote, self.aggregation
        return Strategy(self.algorithm, verifier, self.budget, *voting, self.sampling, self.seed, self.active_task)
