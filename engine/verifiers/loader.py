"""Opens a stored verifier, or a public reward model."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from branchwise.engine.credentials import VERIFIER_KEY_VARIABLE
from branchwise.engine.errors import InputError
from branchwise.engine.generators import identify
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.marks import Decisive
from branchwise.engine.models import checkpoint
from branchwise.engine.models.identity import digest_files
from branchwise.engine.models.model import Model
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime import pools
from branchwise.engine.runtime.loader import ModelConfig, ModelOptions, build_runtime
from branchwise.engine.search.decision import Training
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.verifiers.card import FILE as CARD_FILE
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.formats import FORMATS, Format, ScoreHead
from branchwise.engine.verifiers.head import HEAD_FILE, Head
from branchwise.engine.verifiers.reward_model import RewardModel

_FORMAT_OF_CLASS = {"ForTokenClassification": "trl", "ForProcessRewardModel": "qwen"}


@dataclass(frozen=True)
class VerifierConfig(ModelOptions):
    """How a separate model runs. What is not set comes from the checkpoint."""

    section, key_variable = "verifier", VERIFIER_KEY_VARIABLE

    format: Decisive[str | None] = None
    step_separator: Decisive[str | None] = None
    kv: KVConfig = field(default_factory=KVConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format is not None and self.format not in FORMATS:
            raise InputError(f"verifier.format must be one of {', '.join(FORMATS)}, not {self.format!r}.")

    def model(self, name: str) -> ModelConfig:
        return VerifierModelConfig(name, **{each.name: getattr(self, each.name) for each in fields(ModelOptions)})


class VerifierModelConfig(ModelConfig):
    section, key_variable = "verifier", VERIFIER_KEY_VARIABLE


def load_verifier(source: str | Path, config: VerifierConfig | None = None, kind: str | None = None) -> Verifier:
    """`source` is a folder or a Hugging Face id. A `kind` is checked against what was stored."""
    card = Card.find(Path(source))
    if card and kind and (card.kind == "head") != (kind == "head"):
        raise InputError(f"{source} holds a verifier of the kind {card.kind}. Set verifier={card.kind}.")
    if card and card.kind == "head":
        return Head.load(Path(source), card)
    if kind == "head":
        raise InputError(f"{source} is not the folder of a head. Give the `model` folder that train-prm left.")
    verifier = _load_reward_model(str(source), config or VerifierConfig(), card)
    verifier.needs_steps = verifier.scores_steps = "orm" not in (kind, card and card.kind)
    verifier.trained_on = frozenset(card.trained_on if card else ())
    verifier.threshold = card.threshold if card else None
    verifier.trained_under = (card.training if card else Training(),)
    return verifier


def verifier_identity(source: str) -> str:
    """Returns a digest of all the files that decide its scores."""
    card, files = Card.find(Path(source)), [Path(source, name) for name in (CARD_FILE, HEAD_FILE)]
    own = digest_files(path for path in files if path.is_file())
    return own if card and card.kind == "head" else f"{identify(VerifierModelConfig(source))}-{own}"


@pools.resizing()
def _load_reward_model(name: str, options: VerifierConfig, card: Card | None) -> RewardModel:
    model = options.model(name)
    source = Model.open(name)
    config = source.config
    context = checkpoint.context_length(name, config, model.context, "verifier.context")
    form = _format(name, source.tensors.config, options.format or (card.format if card else None))
    separator = options.step_separator or (card.step_separator if card else "\n")
    tokenizer = Tokenizer(checkpoint.read_tokenizer(name, source.tensors.config), config.vocab_size)
    decoder = model.decoder(source, kv=options.kv)
    head = ScoreHead(form, source, tokenizer, decoder.width, decoder.device)
    form.layout(tokenizer, "a", ["a"], separator)  # a tokenizer that does not suit the format is refused now
    verifier = RewardModel(
        build_runtime(model, decoder, head, options.kv, context, scores=True),
        encode=lambda question, steps: form.layout(tokenizer, question, steps, separator),
        encode_step=lambda number, step: form.continuation(tokenizer, number, step, separator),
        context=context,
        parameters=source.parameters - source.head_parameters + head.parameters,
    )
    verifier.aggregation = card.aggregation if card else form.aggregation
    return verifier


def _format(name: str, config: Any, wanted: str | None) -> Format:
    architecture = (config.architectures or [""])[0]
    if checkpoint.read_adapter_config(name).get("task_type") == "TOKEN_CLS":
        architecture = "ForTokenClassification"
    wanted = wanted or next((form for suffix, form in _FORMAT_OF_CLASS.items() if architecture.endswith(suffix)), None)
    if wanted is None:
        raise InputError(f"{name} does not say how it marks steps. Set verifier.format to one of {', '.join(FORMATS)}.")
    return FORMATS[wanted]
