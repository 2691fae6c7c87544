"""Checks of a separate reward model: its FP8 products at real shapes, and its training without DeepSpeed."""

import numpy as np
import torch
from scipy.special import logit
from torch.nn.functional import binary_cross_entropy_with_logits

from branchwise.engine.benchmark.config import now
from branchwise.engine.benchmark.gpu_check.report import Figures, require
from branchwise.engine.kv.store import GIB, KVConfig
from branchwise.engine.models.checkpoint import read_config
from branchwise.engine.models.sizes import Sizes
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.loader import VerifierConfig, load_verifier
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.memory import footprint
from branchwise.engine.verifiers.training.model import TrainableRewardModel
from branchwise.engine.verifiers.training.packing import Pack

_LEAST_CORRELATION = 0.8  # a wrong product gives about 0, and a random model magnifies FP8's rounding


def fp8_scores(original: str, rounded: str) -> Figures:
    """Scores solutions one at a time and then together, so that passes have from 2 rows to over 1,000."""
    steps = [tuple(chr(97 + (number + step) % 26) * 3**step for step in range(5)) for number in range(26)]
    rows = [Labelled(f"{number} + 3?", own, (True,) * 5) for number, own in enumerate(steps)]

    def log_odds(folder: str) -> np.ndarray:
        verifier = load_verifier(folder, VerifierConfig(kv=KVConfig(pages=1024)))
        scored = [each for part in (rows[:1], rows[1:4], rows[4:]) for each in score_solutions(verifier, None, part)]
        return np.asarray(logit([each.step_scores for each in scored])).ravel()

    correlation = float(np.corrcoef(log_odds(original), log_odds(rounded))[0, 1])
    require(correlation > _LEAST_CORRELATION, f"The scores' correlation is {correlation:.3f}.")
    return {"correlation": correlation}


def train(backbone: str, lora_rank: int, device: torch.device, tokens: int) -> Figures:
    """Takes steps on packs that each have a new length, and compares the peak memory with the calculated one."""
    config = TrainConfig(lora_rank=lora_rank, activation_checkpointing=True, precision="bfloat16")
    scorer = TrainableRewardModel(backbone, lora_rank, bfloat16=True, checkpointing=True).to(device)
    weights = [weight for weight in scorer.parameters() if weight.requires_grad]
    optimizer, losses, times = torch.optim.AdamW(weights, config.peak_learning_rate, fused=True), [], []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for count in range(tokens - 3, tokens + 1):
        parents = [9 if token % 100 == 99 else token - 1 for token in range(count)]
        pack = Pack([token * 7 % 250 for token in range(count)], parents, list(range(0, tokens - 3, 20)))
        log_odds = scorer(pack)
        loss = binary_cross_entropy_with_logits(log_odds, torch.ones_like(log_odds))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(now())
    require(losses[-1] < losses[0], f"The losses are {losses}.")
    figures = {"tokens a second": 3 * tokens / (times[-1] - times[0])}
    if device.type == "cuda":
        peak, planned = (
            torch.cuda.max_memory_allocated(),
            footprint(Sizes.of(read_config(backbone)), config, tokens).total,
        )
        require(peak < planned, f"It took {peak / GIB:.1f} GiB, and {planned / GIB:.1f} were calculated.")
        figures |= {"peak GiB": peak / GIB, "calculated GiB": planned / GIB}
    return figures
