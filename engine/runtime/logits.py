"""What happens to logits before the sampler sees them: penalties, a grammar's mask, and reading off the likeliest."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from branchwise.engine.runtime.download import Download
from branchwise.engine.runtime.requests import AdjustedSampling, Likeliest, MaskedSampling, Sampling
from branchwise.kernels.plan import upload
from branchwise.kernels.sampling import penalize

_BANNED = -3e4  # a logit that fp16 can hold, and that no temperature brings back


def adjust(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Returns the logits after each row's penalties and mask. It may change them in place."""
    adjusted = {row: each for row, each in enumerate(samplings) if isinstance(each, AdjustedSampling)}
    if penalized := {row: each for row, each in adjusted.items() if len(each.seen)}:
        places = [row * logits.shape[1] + each.seen for row, each in penalized.items()]
        scales = [np.full_like(each.offsets, each.scale) for each in penalized.values()]
        columns = places, scales, [each.offsets for each in penalized.values()]
        logits = penalize(logits, *(upload(np.concatenate(column), logits.device) for column in columns))
    masks = {row: each.allowed for row, each in enumerate(samplings) if isinstance(each, MaskedSampling)}
    if any(masks.values()):
        banned = np.zeros(logits.shape, np.bool_)
        for row, allowed in masks.items():
            if allowed:
                bits = np.frombuffer(allowed, np.uint8)
                banned[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little") == 0
        logits.masked_fill_(upload(banned, logits.device), _BANNED)
    return logits


def read_likeliest(logits: Tensor, samplings: Sequence[Sampling]) -> Callable[[], list[Likeliest]]:
    """Queues finding each row's likeliest tokens, as many as it asks for. The returned function waits for them."""
    counts = {row: each.top for row, each in enumerate(samplings) if isinstance(each, AdjustedSampling) and each.top}
    found: list[Likeliest] = [()] * len(samplings)
    if not counts:
        return lambda: found
    wanted = logits[upload(np.array(list(counts)), logits.device)].float().log_softmax(-1)
    download = Download(wanted.topk(min(max(counts.values()), wanted.shape[1])))

    def read() -> list[Likeliest]:
        for (row, count), logprobs, tokens in zip(counts.items(), *download.wait(), strict=True):
            pairs = zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True)
            found[row] = tuple(pair for pair in pairs if pair[1] > _BANNED / 2)
        return found

    return read
