"""Real DeepSpeed ranks, on a tiny backbone."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from branchwise.engine import InputError, Math, load_verifier
from branchwise.engine.journal import Journal
from branchwise.engine.verifiers.calibration import Calibration
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.survey import survey
from branchwise.engine.verifiers.loader import VerifierConfig
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.engine.verifiers.training import launcher
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.job import PACKS, TrainingJob
from branchwise.engine.verifiers.training.model import TrainableRewardModel
from branchwise.engine.verifiers.training.packing import Pack, Packer
from support.fakes import ByteCodec
from support.labels import learnable, write_rows
from support.models import save_tiny, tiny_tokenizer
from support.reward_models import save_trl, trl_scores

ROWS = learnable(40)
CONFIG = TrainConfig(
    precision="float32", learning_rate=2e-3, epochs=20, max_steps=60, pack_tokens=64, batch_packs=2, validate_every=10
)


def train(backbone, work, on_step=None, kind="prm", labels=ROWS.__iter__, **changes):
    losses = {}

    def record(step, steps, found):
        losses[step] = found["loss"]
        if on_step:
            on_step(step)

    card = Card(kind, "step", "\n", tuple(sorted(survey(labels()).families)), "trl")
    return launcher.train_reward_model(labels, card, backbone, replace(CONFIG, **changes), 0, work, record), losses


def killing(work, at):
    def kill(step):
        if step == at:
            for child in psutil.Process().children():
                if child.status() != psutil.STATUS_ZOMBIE and str(work) in child.cmdline():
                    child.kill()

    return kill


def held_out_auroc(folder):
    rows = learnable(20, seed=1, start=100)
    return measure(rows, score_solutions(load_verifier(folder), None, rows, aggregation="last"), Math()).metrics[
        "auroc_within"
    ]


def packer(encode=None, **options):
    encode = encode or (lambda question, steps: ByteCodec().encode(question + "".join(f"{step}\n" for step in steps)))
    return Packer(encode, **{"size": 999, "context": 999, "soft": True, "outcome_only": False, **options})


def store_as_the_first_release_did(path):
    job = json.loads(path.read_text())
    for name in ("activation_checkpointing", "zero_stage", "offload", "memory_gb"):
        del job["config"][name]
    del job["device"]
    job["config"]["lora_rank"] = None
    path.write_text(json.dumps(job))


@pytest.fixture
def no_ranks(monkeypatch):
    monkeypatch.setattr(launcher, "_run_ranks", lambda *arguments: None)


@pytest.fixture(scope="module")
def one_rank(tiny, tmp_path_factory):
    return train(tiny, tmp_path_factory.mktemp("training"))


def test_only_labelled_positions_have_targets_and_an_orm_has_the_last():
    row = replace(ROWS[1], labels=(True, None, False))
    (steps,), (outcome,) = packer().pack([row]), packer(outcome_only=True).pack([row])
    assert (steps.targets, outcome.targets, outcome.labelled) == ([1, 0], [0], steps.labelled[-1:])
    assert not list(packer(outcome_only=True).pack([replace(row, finished=False)]))


def test_a_pack_scores_each_step_as_serving_does(tmp_path):
    verifier = load_verifier(save_trl(tmp_path))
    (pack,) = packer(verifier.encode).pack(ROWS[:12])
    served = [score for row in score_solutions(verifier, None, ROWS[:12]) for score in row.step_scores]
    assert TrainableRewardModel(str(tmp_path), None, False)(pack).sigmoid().tolist() == pytest.approx(served, abs=1e-4)
    assert len(pack.tokens) < sum(len(verifier.encode(row.question, row.steps)) for row in ROWS[:12]) * 0.7


FAMILIES = {
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "embedding_multiplier": 3.0},
    "olmo2": {},
    "gpt2": {"head_dim": ..., "num_key_value_heads": ...},
    "opt": {"head_dim": ..., "num_key_value_heads": ..., "ffn_dim": 96, "word_embed_proj_dim": 32},
}


@pytest.mark.parametrize(("family", "lora_rank"), [*zip(FAMILIES, [0, 4, 0, 4, 4, 4], strict=True)])
def test_any_decoder_learns_on_packs_and_is_served_with_the_same_scores(tmp_path, family, lora_rank):
    backbone, folder = save_tiny(tmp_path / "backbone", architecture=family, **FAMILIES[family]), tmp_path / "prm"
    (pack,) = packer(load_verifier(save_trl(tmp_path / "layout")).encode).pack(ROWS[:6])
    scorer, losses = TrainableRewardModel(backbone, lora_rank, bfloat16=True, checkpointing=bool(lora_rank)), []
    weights = {name: weight for name, weight in scorer.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.Adam(weights.values(), 3e-3)
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.binary_cross_entropy_with_logits(scorer(pack), torch.tensor(pack.targets)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert all(weight.grad.any() for weight in weights.values())

    exact = TrainableRewardModel(backbone, lora_rank, bfloat16=False)
    exact.load_state_dict(weights, strict=False)
    expected = exact(pack).sigmoid().tolist()
    exact.export({}, Calibration(1.0, 0.0, 0.0), folder)
    tiny_tokenizer().save_pretrained(folder)
    verifier = load_verifier(folder, VerifierConfig(dtype="float32"))
    served = [score for row in score_solutions(verifier, None, ROWS[:6]) for score in row.step_scores]
    assert served == pytest.approx(expected, abs=1e-5)
    assert max(served) - min(served) > 1e-3


@pytest.mark.parametrize(("context", "kept"), [(16_384, 12), (4096, 4)])
def test_only_the_backbones_context_cuts_a_solution(tmp_path, no_ranks, caplog, context, kept):
    rows = [replace(row, steps=("a" * 999,) * 12, labels=(True,) * 11 + (row.correct,)) for row in learnable(4, 2)]
    backbone = save_tiny(tmp_path / "backbone", max_position_embeddings=context)
    train(backbone, tmp_path, labels=rows.__iter__)
    with Journal(tmp_path / PACKS) as packs:
        pack = Pack(**packs.get(0))
    opening = 1 + len(rows[0].question)
    assert pack.labelled == [opening + 1000 * steps - 1 for steps in range(1, kept + 1)]
    assert ("beyond the backbone's context of 4096 tokens" in caplog.text) == (kept < 12)


def test_a_checkpoint_keeps_its_plan_and_refuses_another_layout(tiny, tmp_path, no_ranks):
    train(tiny, tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/latest").touch()
    train(tiny, tmp_path, activation_checkpointing=True)
    assert TrainingJob.load(tmp_path).config == replace(CONFIG, lora_rank=0, activation_checkpointing=True)
    with pytest.raises(InputError, match=r"was saved with train\.zero_stage=2"):
        train(tiny, tmp_path, zero_stage=3)


def test_the_launchers_memory_does_not_grow_with_the_label_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_run_ranks", lambda *arguments: None)  # a rank reads one batch of packs at a time
    monkeypatch.setattr(
        "branchwise.engine.data.readers._CHUNK", 4096
    )  # so that small files already fill the read buffer

    def peak_and_size(copies):
        rows = [replace(row, labels=(None, None, row.correct)) for row in ROWS] * copies
        path = write_rows(tmp_path / f"{copies}.jsonl", rows)
        tracemalloc.start()
        train(tiny, tmp_path / f"work-{copies}", labels=lambda: read_labels(path))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, path.stat().st_size

    _, (low, small), *larger = map(peak_and_size, (1, 2, 8, 9))  # the first pays for imports and caches
    high, large = min(larger)  # the whole process is traced, so a table that is resized elsewhere can spoil one run
    assert high - low < (large - small) / 2  # rows that were kept would take more room than their text


@pytest.mark.process
def test_the_trained_model_learns_and_scores_the_same_in_plain_transformers(one_rank):
    folder, row = one_rank[0], ROWS[1]
    assert held_out_auroc(folder) > 0.95
    served = score_solutions(load_verifier(folder), None, [row])[0].step_scores
    assert served == pytest.approx(trl_scores(folder, row.question, row.steps), abs=1e-4)


@pytest.mark.process
def test_two_ranks_give_the_loss_of_one(tiny, tmp_path, one_rank):
    assert train(tiny, tmp_path, ranks=2)[1] == pytest.approx(one_rank[1], abs=1e-4)


@pytest.mark.process
def test_killed_training_resumes_to_the_same_weights_unless_its_checkpoint_is_damaged(tiny, tmp_path, one_rank):
    with pytest.raises(RuntimeError, match="Rank 0 ended with status -9"):
        train(tiny, tmp_path / "work", killing(tmp_path / "work", 11))
    store_as_the_first_release_did(tmp_path / "work/job.json")
    shutil.copytree(tmp_path / "work", tmp_path / "damaged")
    folder, losses = train(tiny, tmp_path / "work")
    assert 10 < min(losses) < 60
    resumed, whole = (load_file(path / "model.safetensors") for path in (folder, one_rank[0]))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)

    for file in (tmp_path / "damaged").rglob("*_states.pt"):
        file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(InputError, match=r"checkpoint.*is damaged"):
        train(tiny, tmp_path / "damaged")


@pytest.mark.process
def test_an_orm_trained_with_lora_leaves_other_weights_alone_and_stops_early(tiny, tmp_path):
    options = {"lora_rank": 4, "learning_rate": 2e-2, "max_steps": 400, "validate_every": 2, "patience": 3}
    folder, losses = train(tiny, tmp_path, kind="orm", **options)
    before, after = load_file(f"{tiny}/model.safetensors"), load_file(folder / "model.safetensors")
    changed = {key for key in before.keys() & after.keys() if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if "_proj" in key}
    assert held_out_auroc(folder) > 0.9
    assert max(losses) < 300


@pytest.mark.process
def test_two_ranks_of_zero_3_with_bf16_lora_offload_and_checkpointing_resume_to_the_weights_of_zero_2(tmp_path):
    backbone = save_tiny(tmp_path / "backbone", intermediate_size=1600)  # ZeRO-3 keeps smaller weights whole
    rows, work = learnable(30, 2), tmp_path / "work"  # three validation packs, which two ranks cannot share evenly
    options = {"labels": rows.__iter__, "lora_rank": 4, "precision": "bfloat16", "pack_tokens": 32}
    options |= {"max_steps": 12, "validate_every": 3}
    plain, expected = train(backbone, tmp_path / "plain", **options)

    options |= {"ranks": 2, "zero_stage": 3, "offload": "all", "activation_checkpointing": True}
    with pytest.raises(RuntimeError, match="ended with status"):
        train(backbone, work, killing(work, 4), **options)
    folder, losses = train(backbone, work, **options)
    assert (min(losses) > 3, TrainingJob.load(work).validation_packs) == (True, 3)
    assert losses == pytest.approx({step: expected[step] for step in losses}, abs=1e-4)
    found, wanted = (load_file(path / "model.safetensors") for path in (folder, plain))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-2)
    adapted = "model.layers.0.mlp.up_proj.weight"
    assert (found[adapted].dtype, found["score.weight"].dtype) == (torch.bfloat16, torch.float32)
    assert not torch.allclose(found[adapted].float(), load_file(f"{backbone}/model.safetensors")[adapted], atol=2e-3)


@pytest.mark.process
def test_a_loss_that_turns_nan_is_reported(tmp_path):
    weights = load_file(path := f"{save_tiny(tmp_path / 'backbone')}/model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full((64,), torch.nan)}, path)
    with pytest.raises(InputError, match="checkpoint is damaged"):
        train(str(tmp_path / "backbone"), tmp_path / "work")
    with pytest.raises(InputError, match="loss turned NaN at step"):
        train(save_tiny(tmp_path / "sound"), tmp_path / "diverging", learning_rate=3e37)


@pytest.mark.parametrize(("problems", "size"), [(10, 64), (400, 125), (4000, 512)])
def test_few_labels_go_into_smaller_packs_so_that_an_epoch_has_enough_steps(problems, size):
    rows = [Labelled(str(number), ("a",), (True,)) for number in range(problems)]
    packer = Packer(lambda question, steps: [int(question)] * 20, 512, 999, soft=False, outcome_only=False)
    assert packer.fitted(rows, 64).size == size
