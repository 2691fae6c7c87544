"""Two branches on one prefix, through decoders and through plain transformers."""

import torch

from branchwise.engine import ModelConfig
from branchwise.engine.kv.store import KVStore
from branchwise.engine.models.model import Model
from branchwise.kernels.plan import AttentionPlan, Segment

TOKENS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
TOKENS[1, :32], TOKENS[:, 34] = TOKENS[0, :32], 0


@torch.inference_mode()
def forked_states(*stages, taps=()):
    """Returns the branches' final hidden states, and their taps."""
    stores = [KVStore(stage.kv_shape, 4) for stage in stages]
    prefix, branches = [Segment([0, 1], 0, 32)], [Segment([0, 1, page], 32, 8) for page in (2, 3)]
    for tokens, segments in ((TOKENS[0, :32], prefix), (TOKENS[:, 32:].flatten(), branches)):
        stream, tapped, plan = None, [], AttentionPlan.of(segments, torch.device("cpu"))
        for stage, store in zip(stages, stores, strict=True):
            stream, own = stage.forward(tokens, plan, store, taps, stream)
            tapped += own
    return stream, tapped


def settings(folder, **options):
    return ModelConfig(str(folder), devices="cpu", dtype="float32", **options)


@torch.inference_mode()
def forked_logits(folder, **options):
    source, model = Model.open(str(folder)), settings(folder, **options)
    return model.head(source)(forked_states(model.decoder(source))[0])


@torch.no_grad()
def assert_matches(folder, plain, tolerance=1e-4, **options):
    expected = plain(input_ids=TOKENS, use_cache=False).logits[:, 32:].flatten(0, 1)
    torch.testing.assert_close(forked_logits(folder, **options), expected, atol=tolerance, rtol=0)
