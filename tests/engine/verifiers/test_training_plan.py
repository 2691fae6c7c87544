"""What training is calculated to need, and where it runs. The GPUs here are made up."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from branchwise.engine import InputError
from branchwise.engine.models.checkpoint import read_config
from branchwise.engine.models.sizes import Sizes
from branchwise.engine.verifiers.training import attention, memory
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.devices import first_device
from branchwise.engine.verifiers.training.launcher import check_trainable
from branchwise.engine.verifiers.training.memory import GIB, activation_bytes, count_parameters, footprint
from branchwise.engine.verifiers.training.model import TrainableRewardModel
from branchwise.engine.verifiers.training.packing import Pack
from branchwise.engine.verifiers.training.planning import Planner
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.train_prm.flow import training_device
from support.models import save_tiny

SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_7B, LLAMA_8B = (
    transformers.AutoConfig.for_model(kind, **dict(zip(SHAPE, shape, strict=True)), num_key_value_heads=kv_heads)
    for kind, *shape, kv_heads in [("qwen2", 152064, 3584, 18944, 28, 28, 4), ("llama", 128256, 4096, 14336, 32, 32, 8)]
)


def on_a_gpu(model=QWEN_7B, tokens=16_384, memory=80e9, host=256):
    return Planner(Sizes.of(model), tokens, True, int(memory), host * GIB)


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made within it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        given, made = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
            for tree in (arguments, result)
        )
        self.live.update({storage: storage.nbytes() for storage in made - given})
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("architecture", "lora_rank", "width", "checkpointing", "branched"),
    [
        ("qwen2", 4, 2, True, False),
        ("qwen2", 4, 2, True, True),
        ("qwen2", 4, 2, False, False),
        ("llama", 0, 2, False, True),
        ("llama", 0, 4, True, True),
        ("qwen3", 0, 4, False, False),
        ("gemma2", 4, 2, True, True),
        ("mixtral", 0, 2, False, True),
        ("mixtral", 4, 2, True, False),
    ],
)
def test_the_calculated_activations_bound_a_real_pass_closely(
    tmp_path, monkeypatch, architecture, lora_rank, width, checkpointing, branched
):
    for module in (attention, memory):
        monkeypatch.setattr(module, "BLOCK", 32)  # about half the hidden size, as in a 7B model
        monkeypatch.setattr(module, "SHORT_BLOCK", 8)
    backbone = save_tiny(tmp_path, architecture=architecture, num_hidden_layers=4, intermediate_size=256)
    scorer, tokens = TrainableRewardModel(backbone, lora_rank, width == 2, checkpointing), 512
    parents = [9 if branched and token % 20 == 19 else token - 1 for token in range(tokens)]
    for weight in scorer.parameters():
        weight.grad = torch.zeros_like(weight)  # gradients are counted apart
    with PeakMemory() as measured:
        scorer(Pack([7] * tokens, parents, [tokens - 1], [1.0])).sum().backward()

    config = TrainConfig(lora_rank=lora_rank, activation_checkpointing=checkpointing)
    model = Sizes.of(read_config(backbone))
    assert 1 <= activation_bytes(model, config, tokens, width) / measured.peak < 1.6
    counts = [sum(each.numel() for each in scorer.parameters() if each.requires_grad == on) for on in (False, True)]
    assert count_parameters(model, lora_rank) == pytest.approx(counts, rel=0.01)


@pytest.mark.parametrize("model", [QWEN_7B, LLAMA_8B], ids=["Qwen2.5-7B", "Llama-3-8B"])
def test_by_default_a_7b_model_with_a_long_solution_fits_one_gpu_of_80_gb(model):
    planner = on_a_gpu(model)
    chosen = planner.plan(TrainConfig())
    assert chosen == TrainConfig(lora_rank=16, activation_checkpointing=True)
    need = footprint(planner.model, chosen, planner.tokens)
    assert 14e9 < need.weights < need.total < 45e9
    assert "Every weight (train.lora_rank=0) would take" in planner.describe(TrainConfig(), chosen)


def test_every_weight_is_trained_where_that_fits():
    assert on_a_gpu(tokens=512, memory=1e12).plan(TrainConfig()) == TrainConfig(
        lora_rank=0, activation_checkpointing=False
    )
    for config in (TrainConfig(offload="optimizer"), TrainConfig(ranks=4, zero_stage=3)):
        assert on_a_gpu().plan(config) == replace(config, lora_rank=0, activation_checkpointing=True)


@pytest.mark.parametrize(
    ("gpu", "settings", "message"),
    [
        ({}, {"lora_rank": 0}, "every weight.*does not fit.*train.lora_rank=16 or train.offload=optimizer"),
        ({}, {"activation_checkpointing": False}, "Set train.activation_checkpointing=true"),
        ({"memory": 40e9}, {"precision": "float32"}, "Set train.precision=bfloat16"),
        ({"host": 64}, {"lora_rank": 0, "offload": "optimizer"}, "train.offload=optimizer takes .* host memory"),
        ({"tokens": 100_000}, {"pack_tokens": 50_000}, "a lower train.pack_tokens"),
        ({"memory": 8e9}, {}, "a smaller train.backbone"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_setting_that_helps(gpu, settings, message):
    with pytest.raises(InputError, match=message):
        on_a_gpu(**gpu).plan(TrainConfig(**settings))


def test_training_beside_a_gateway_plans_for_the_memory_that_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(total_memory=79 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (24 * GIB, 79 * GIB))
    early, late = (Planner.on(torch.device("cuda", 0), Sizes.of(QWEN_7B), TrainConfig(), size) for size in (0, 2048))
    assert not replace(early, tokens=2048).plan(TrainConfig()).activation_checkpointing
    assert late.plan(TrainConfig()) == TrainConfig(lora_rank=16, activation_checkpointing=True)


def test_a_backbone_whose_text_decoder_could_not_be_loaded_again_is_refused_before_training(tmp_path):
    transformers.AutoConfig.for_model("qwen2_5_vl", text_config={"num_hidden_layers": 1}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="qwen2_5_vl_text"):
        check_trainable(str(tmp_path), TrainConfig())


def test_a_backbone_is_refused_by_its_config_alone(tmp_path):
    QWEN_7B.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"of a rank's 4\.0, before any activations.*train\.memory_gb"):
        check_trainable(str(tmp_path), TrainConfig(memory_gb=4))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.offload=all", "needs train.zero_stage=3"),
        ("train.offload=disk", "train.offload"),
        ("train.zero_stage=1", "train.zero_stage"),
        ("train.lora_rank=-1", "train.lora_rank must be 0 or more"),
        ("train.memory_gb=0", "train.memory_gb must be above 0"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        Settings.parse(compose_all([override])[0])


@pytest.mark.parametrize(
    ("overrides", "device"),
    [
        ("train.ranks=4", "cuda:0"),
        ("model.devices=cpu", "cpu"),
        ("model.devices=cuda:2 train.ranks=2", "cuda:2"),
        ("model.devices=cuda:2 verifier.devices=cuda:3", "cuda:3"),
        ("verifier.devices=cpu", "cpu"),
    ],
)
def test_training_runs_on_the_verifiers_device_or_else_the_generators(monkeypatch, overrides, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert training_device(Settings.parse(compose_all(overrides.split())[0])) == torch.device(device)


@pytest.mark.parametrize(
    ("gpus", "devices", "message"),
    [
        (0, "cuda", "verifier.devices=cuda is not on this machine"),
        (2, "cuda:2", "Choose from auto, cpu, cuda, cuda:0, cuda:1"),
        (2, "cuda:1", "train.ranks=2 needs as many GPUs, and this machine has 1 from verifier.devices=cuda:1 on"),
    ],
)
def test_missing_gpus_are_refused(monkeypatch, gpus, devices, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(InputError, match=message):
        first_device(devices, 2)
