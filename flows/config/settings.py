"""The whole config as frozen dataclasses. It is checked here, at the flows' door."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from branchwise.engine.benchmark.config import BenchConfig, Workload
from branchwise.engine.capacity import PlanConfig
from branchwise.engine.credentials import KEY_VARIABLE, require_plain_url
from branchwise.engine.data.dataset import DataConfig, Split
from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.files import short_digest
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.marks import Decisive, Loaded, Neutral
from branchwise.engine.models.checkpoint import read_generation_config
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.decision import name_of
from branchwise.engine.search.generator import Capability
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Algorithm
from branchwise.engine.search.verifier import Confidence, Verifier
from branchwise.engine.serving.config import DeployConfig, ServeConfig
from branchwise.engine.tasks.grading import OwnTask, WithGrader
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.gate import GateConfig
from branchwise.engine.verifiers.labels.methods import Labelling
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.workers.config import ClusterConfig
from branchwise.engine.workers.ray.client import require_ray
from branchwise.flows.config.cascade import CascadeSettings
from branchwise.flows.config.decision import decided, unescape
from branchwise.flows.config.plugins import digest, instantiate, locate
from branchwise.flows.config.reference import short_name
from branchwise.flows.config.schedule import ScheduleConfig
from branchwise.flows.config.task import make_task
from branchwise.flows.config.validation import validate
from branchwise.flows.config.verifier import VerifierKind, VerifierSettings, with_options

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

    @classmethod
    def parse(cls, config: Mapping[str, Any], command: str = "evaluate") -> "Settings":
        """Decides the task and the prompt for `command`. With a cascade, a stage's sections are those of the last."""
        validate(CascadeSettings, config.get("cascade") or {}, "cascade")
        config = decided(config, command)
        if stages := validate(CascadeSettings, config.get("cascade") or {}, "cascade").stages:
            config = {**config, **(list(stages.values())[-1].sections or {})}
        if isinstance(section := config.get("verifier"), Mapping):
            config = {**config, "verifier": with_options(section)}
        config = _with_recommended_sampling(config)
        settings = validate(cls, {**config, "concurrency": 1} if config.get("concurrency", 1) is None else config)
        if config["concurrency"] is None:
            settings = replace(settings, concurrency=256 if settings.model.wants_gpu() else 64)
        require_positive("", concurrency=settings.concurrency, tensor_parallel=settings.tensor_parallel)
        if settings.concurrency > MAX_CONCURRENCY:
            raise InputError(f"concurrency can be at most {MAX_CONCURRENCY}, not {settings.concurrency}.")
        require_plain_url("url", settings.url, KEY_VARIABLE)
        if settings.model.url and "head" in (each.kind for each in (settings.verifier, *settings.verifier.factors)):
            raise Capability.WEIGHTS.refusal("A head")
        settings._check_workers()
        prompt, verifier, backbone = settings.prompt, settings.verifier, settings.train.backbone
        settings.strategy(None if verifier.kind == "none" else Confidence())
        for own in verifier.own_sections:
            locate("verifier", own["_target_"])
        separator = verifier.step_separator and unescape(verifier.step_separator)
        if verifier.format == "skywork" and "\n\n" in prompt.step_separator:  # it reads blank lines
            separator = separator or prompt.step_separator
        return replace(
            settings,
            model=replace(settings.model, name=os.path.expanduser(settings.model.name)),  # noqa: PTH111 (keeps "./")
            train=replace(settings.train, backbone=backbone and os.path.expanduser(backbone)),  # noqa: PTH111
            verifier=replace(verifier, step_separator=separator),
        )

    def _check_workers(self) -> None:
        if self.replicas is not None and not 1 <= self.replicas <= MAX_REPLICAS:
            raise InputError(f"replicas must be from 1 to {MAX_REPLICAS}, not {self.replicas}.")
        if self.cluster.kind == "ray":
            require_ray()
            for name, devices in {"model": self.model.devices, "verifier": self.verifier.devices}.items():
                if devices.startswith("cuda:"):
                    raise InputError(f"Ray chooses the GPUs, so {name}.devices cannot be {devices}. Set it to cuda.")

    @property
    def stages(self) -> "dict[str, Settings]":
        """Each stage of the cascade, as it would run alone."""
        shared: dict[str, Any] = asdict(self) | {"cascade": {}}
        return {name: Settings.parse(shared | (stage.sections or {})) for name, stage in self.cascade.stages.items()}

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

    def problems(self, split: Split | None = None, limit: int | None = None, allow_none: bool = False) -> list[Problem]:
        """Reads the problems as the task needs them: by default, those to evaluate on."""
        (task := self.active_task).check()
        return self.data.load(split or self.data.evaluation_split, limit, allow_none=allow_none, task=task)

    @property
    def search_name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.search["_target_"].rpartition(".")[2]).lower()

    @property
    def model_name(self) -> str:
        return short_name(self.model.name)

    @property
    def registered_name(self) -> str:
        return self.registry.name or f"{self.model_name}-{self.verifier.kind}"

    def plugin_digest(self, *sections: str) -> str:
        """Digests the user's code that these sections name, and any task or verifier that earlier releases lack."""
        more = [{"task": self.task}, self.task] if name_of(self.task) != "math" else []
        more += [{"times": self.verifier.times}] if self.verifier.times else []
        return digest(*(getattr(self, section) for section in sections), *more, *self.verifier.own_sections)

    def rows_digest(self, problems: Sequence[Problem]) -> str | None:
        """Digests the whole rows, if the user's own code grades them and so may read any column."""
        if not isinstance(self.active_task, WithGrader | OwnTask):
            return None
        return short_digest(json.dumps([problem.row for problem in problems]).encode())

    def check_command(self, command: str) -> None:
        """Refuses the settings that a command would ignore."""
        if command != "evaluate" and self.url:
            raise InputError(f"url is for evaluate, and {command} would not use it. Leave it out.")
        if command not in ("solve", "evaluate", "serve", "deploy") and self.cascade.stages:
            raise InputError(f"cascade is for solve, evaluate, serve and deploy, and {command} would not use it.")

    def check_servable(self) -> None:
        self.serve.admit(self.budget)
        self.cascade.require_thresholds()
        for stage in self.stages.values():
            stage.check_servable()
        if self.verifier.runs_tests:
            raise InputError("The gateway runs no test that a request brings, so it cannot use verifier=tests.")

    @property
    def advice(self) -> list[str]:
        """Warnings about settings that go badly together."""
        advice = []
        room = min(self.budget, self.prompt.max_tokens)
        if self.prompt.thinking and (self.prompt.thinking_budget or room) >= room and self.prompt.thinking_budget != 0:
            advice.append(
                f"A thought may use all {room} tokens that budget and prompt.max_tokens allow, and leave no answer. "
                "Set prompt.thinking_budget below that."
            )
        return advice

    def for_serving(self) -> "Settings":
        """Makes searches take turns, in the generator and in the verifier."""
        return replace(self.with_verifier(fair=True), model=replace(self.model, fair=True))

    def with_verifier(self, **changes: Any) -> "Settings":
        return replace(self, verifier=replace(self.verifier, **changes))

    def strategy(self, verifier: Verifier | None) -> Strategy:
        voting = self.vote, self.aggregation
        return Strategy(self.algorithm, verifier, self.budget, *voting, self.sampling, self.seed, self.active_task)


def _with_recommended_sampling(config: Mapping[str, Any]) -> Mapping[str, Any]:
    sampling = config.get("sampling")
    if not (isinstance(sampling, Mapping) and "model" in sampling.values()):
        return config
    name = os.path.expanduser(validate(ModelConfig, config["model"], "model").name)  # noqa: PTH111
    given = {key: value for key, value in read_generation_config(name).items() if value is not None}
    if given.get("top_k", 1) <= 0:
        given["top_k"] = None
    defaults = asdict(Sampling()) | given
    return {**config, "sampling": {key: defaults.get(key) if x == "model" else x for key, x in sampling.items()}}
