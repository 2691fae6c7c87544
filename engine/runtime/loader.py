"""Turns a checkpoint into a model that is ready to run."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import torch

from branchwise.engine.credentials import MODEL_KEY_VARIABLE, require_plain_url
from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.offload.transfers import OffloadBackend
from branchwise.engine.kv.store import KVConfig, KVShape, KVStore
from branchwise.engine.marks import Decisive, Neutral
from branchwise.engine.models import checkpoint
from branchwise.engine.models.decoder import Decoder
from branchwise.engine.models.identity import model_identity
from branchwise.engine.models.linear import Projections, Shard
from branchwise.engine.models.model import Model
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime import pools
from branchwise.engine.runtime.backbone import Backbone
from branchwise.engine.runtime.executor import Head, ModelExecutor
from branchwise.engine.runtime.graphs import Agree
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.offload import Offloader
from branchwise.engine.runtime.ranks.executor import RanksExecutor
from branchwise.engine.runtime.ranks.layout import ONE_PROCESS, Layout
from branchwise.engine.runtime.ranks.transfers import RankTransfers
from branchwise.engine.runtime.requests import Executor
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.runtime.speculation import Drafter
from branchwise.kernels import reference
from branchwise.kernels.backend import select
from branchwise.kernels.fp8 import E4M3

log = logging.getLogger(__name__)

CPU_ROWS, GPU_ROWS = 384, 2048  # the default `batch_tokens`
MOST_DRAFTS = 7  # for `speculate=true`

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How any model runs, be it a generator or a verifier. `conf/config.yaml` says what each field means."""

    section: ClassVar[str] = "model"  # the config section that error messages name
    key_variable: ClassVar[str] = MODEL_KEY_VARIABLE

    dtype: Decisive[str] = "auto"
    devices: Decisive[str] = "auto"
    context: Decisive[int | None] = None
    batch_tokens: Neutral[int | None] = None
    quantize: Decisive[str | None] = None
    cuda_graphs: Neutral[bool] = True
    fair: Neutral[bool] = False  # searches take turns. See `Scheduler`
    url: Neutral[str | None] = None  # of a server that runs the model, whose fingerprint is checked instead
    api: Decisive[str | None] = None  # of that server. None is completions
    served_name: Decisive[str | None] = None

    def __post_init__(self) -> None:
        require_positive(self.section, context=self.context, batch_tokens=self.batch_tokens)
        require_plain_url(f"{self.section}.url", self.url, self.key_variable)
        if self.url and (self.quantize or self.dtype != "auto"):
            raise InputError(f"With {self.section}.url the server chooses the precision. Leave out quantize and dtype.")
        if self.served_name and not self.url:
            raise InputError(f"{self.section}.served_name is a server's name for the model. Set {self.section}.url.")
        if self.api not in (None, "completions", "chat") or (self.api == "chat" and not self.url):
            raise InputError(f"{self.section}.api must be completions, or chat with {self.section}.url.")
        if self.dtype not in ("auto", *_DTYPES):
            raise InputError(f"{self.section}.dtype must be auto, {', '.join(_DTYPES)}, not {self.dtype!r}.")
        if self.quantize not in (None, "int8"):
            raise InputError(f"{self.section}.quantize must be int8 or null, not {self.quantize!r}.")


@dataclass(frozen=True)
class ModelConfig(ModelOptions):
    name: Decisive[str]
    speculate: Neutral[bool | int | None] = None
    max_requests: Neutral[int] = 32
    retry_seconds: Neutral[float] = 120

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self.section, max_requests=self.max_requests, retry_seconds=self.retry_seconds)
        if (self.speculate or 0) < 0:
            raise InputError(f"{self.section}.speculate must be 0 or more, not {self.speculate}.")

    def placement(self) -> tuple[torch.device, torch.dtype]:
        gpus = torch.cuda.device_count()
        choices = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
        if self.devices not in choices:
            raise InputError(
                f"{self.section}.devices={self.devices} is not on this machine. Choose from {', '.join(choices)}."
            )
        device = torch.device(("cuda" if gpus else "cpu") if self.devices == "auto" else self.devices)
        return device, _DTYPES.get(self.dtype, torch.bfloat16 if device.type == "cuda" else torch.float32)

    def wants_gpu(self) -> bool:
        return self.devices != "cpu" if self.devices != "auto" else torch.cuda.device_count() > 0

    def rows(self) -> int:
        """Returns `batch_tokens`, or the device's default."""
        return self.batch_tokens or (GPU_ROWS if self.wants_gpu() else CPU_ROWS)

    def drafts(self) -> int:
        """Returns the most draft tokens per pass: 0 by default on a GPU, where the host must wait to check them."""
        wanted = not self.wants_gpu() if self.speculate is None else self.speculate
        return MOST_DRAFTS if wanted is True else int(wanted)

    def precision(self) -> str:
        """Returns the name of the backend's function that makes the linear layers."""
        if self.quantize:
            return "int8_linear"
        default = self.dtype == "auto" and not self.wants_gpu()
        stored = checkpoint.read_config(self.name, whole=True).dtype if default else None
        return "bf16_linear" if stored == torch.bfloat16 else "linear"

    def kv_shape(self, decoder: Decoder, kv: KVConfig) -> KVShape:
        """Returns the KV shape and dtype. Beside FP8, only the CPU kernels store KV narrower than they compute."""
        narrows = (decoder.device.type, decoder.dtype) == ("cpu", torch.float32)
        choices = {name: dtype for name, dtype in _DTYPES.items() if dtype == decoder.dtype}
        choices |= {"float16": torch.float16} if narrows else {}
        choices["fp8"] = E4M3
        if kv.dtype != "auto" and kv.dtype not in choices:
            raise InputError(
                f"kv.dtype={kv.dtype} does not suit a {self.section} that computes in {next(iter(choices))} on "
                f"{decoder.device.type}. Choose from auto, {', '.join(choices)}."
            )
        default = decoder.dtype if self.precision() == "linear" else torch.float16
        return replace(decoder.kv_shape, dtype=choices.get(kv.dtype, default))

    def decoder(
        self, source: Model, shard: Shard | None = None, layers: range | None = None, kv: KVConfig | None = None
    ) -> Decoder:
        projections = self._projections(source, shard)
        if kv and kv.dtype == "fp8" and projections.device.type == "cpu":  # the CPU kernels read no FP8 pages
            projections = replace(projections, backend=reference, cache=None)
        return source.decoder(projections, layers)

    def head(self, source: Model) -> Head:
        return source.head(self._projections(source))

    def _projections(self, source: Model, shard: Shard | None = None) -> Projections:
        device, dtype = self.placement()
        if self.quantize and (device.type, dtype) != ("cpu", torch.float32):
            raise InputError("quantize=int8 is for a CPU that computes in float32. Elsewhere, use an FP8 checkpoint.")
        backend = select(device, dtype)
        cache = source.cache if getattr(backend, "__name__", "") == "branchwise.kernels.cpu" else None
        return Projections(source.tensors, device, dtype, backend, self.precision(), shard, cache)


@pools.resizing()
def load_model(model: ModelConfig, kv: KVConfig, layout: Layout = ONE_PROCESS) -> LoadedModel:
    source = Model.open(model.name)
    config = source.config
    context = checkpoint.context_length(model.name, config, model.context)
    tokenizer = checkpoint.read_tokenizer(model.name, source.tensors.config)
    if layout.ranks > 1:
        executor = _start_ranks(model, source, kv, context, layout)
        tiers = RankTransfers(executor.call_all) if kv.host_gb or kv.bus else None
        runtime = _runtime(executor, tiers, min(shard["pages"] for shard in executor.shards), model, kv)
        kv_heads, bits = tuple(shard["kv_heads"] for shard in executor.shards), executor.shards[0]["weight_bits"]
    else:
        head, decoder = model.head(source), model.decoder(source, kv=kv)
        runtime = build_runtime(model, decoder, head, kv, context)
        kv_heads, bits = (decoder.kv_shape.kv_heads,), decoder.weight_bits
    ends = checkpoint.read_end_tokens(model.name, tokenizer)
    source.require_unchanged()
    return LoadedModel(
        name=model.name,
        fingerprint=source.fingerprint,
        runtime=runtime,
        tokenizer=Tokenizer(tokenizer, config.vocab_size, ends),
        context=context,
        parameters=source.parameters,
        layers=source.layers,
        kv_heads=kv_heads,
        weight_bits=bits,
        identity=source.identity,
    )


def build_runtime(
    model: ModelConfig,
    decoder: Decoder,
    head: Head,
    kv: KVConfig,
    context: int,
    scores: bool = False,
) -> Runtime:
    backbone = build_backbone(model, decoder, kv, context)
    return _runtime(ModelExecutor(backbone, head, scores), backbone.transfers, backbone.pages, model, kv)


def build_backbone(
    model: ModelConfig, decoder: Decoder, kv: KVConfig, context: int, part: str = "", agree: Agree = bool
) -> Backbone:
    """`part` names a rank's part of the model on the bus."""
    shape = model.kv_shape(decoder, kv)
    store = KVStore(shape, kv.pool_pages(shape, decoder.device), kv.page_size, decoder.device)
    transfers = kv.transfers(store, _bus_name(model) + part if kv.bus else "", log.warning)
    return Backbone(decoder, store, transfers, (model.rows(), -(-context // kv.page_size)), model.cuda_graphs, agree)


def _start_ranks(model: ModelConfig, source: Model, kv: KVConfig, context: int, layout: Layout) -> RanksExecutor:
    layout.check(source.layers, source.kv_heads)
    on_gpu = (device := model.placement()[0]).type == "cuda"
    if on_gpu and layout.ranks > (gpus := torch.cuda.device_count() - (device.index or 0)):
        raise InputError(
            f"tensor_parallel x pipeline_parallel needs {layout.ranks} GPUs, and there are {gpus} from {device} on."
        )
    head_share = source.config.vocab_size * source.config.hidden_size / source.parameters
    layers = [(each.start, each.stop) for each in layout.layer_ranges(source.layers, head_share)]
    return RanksExecutor(
        layout, {"model": asdict(model), "kv": asdict(kv), "context": context, "layers": layers}, on_gpu
    )


def _runtime(executor: Executor, tiers: OffloadBackend | None, pages: int, model: ModelConfig, kv: KVConfig) -> Runtime:
    if model.fair:  # it serves, and the next release or a retraining must fit beside it
        pools.leave_room()
    cache = TreeCache(pages, kv.page_size)
    runtime = Runtime(
        executor,
        cache,
        model.rows(),
        offloader=Offloader(cache, tiers, bool(kv.bus)) if tiers else None,
        drafter=Drafter(cache, model.drafts()) if model.drafts() else None,
        fair=model.fair,
    )
    if kv.is_automatic(model.placement()[0]):
        pools.manage(runtime)
    return runtime


def _bus_name(model: ModelConfig) -> str:
    """Workers share pages only if they round alike, and bf16 products depend on the processor."""
    precision, rounding = model.precision(), "rotated-int8" if model.quantize else "stored"
    if precision == "bf16_linear":
        from branchwise.kernels.cpu.dot_tiles import BF16_PRODUCTS

        rounding = "bf16-products" if BF16_PRODUCTS else rounding
    return f"{model_identity(model.name)}:{rounding}:{model.placement()[1]}"
