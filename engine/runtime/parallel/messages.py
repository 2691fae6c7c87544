"""What passes between the driver and the ranks on each tick: integers one way, and safetensors the other."""

from array import array
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from safetensors.torch import load, save

from branchwise.engine.kv import Write
from branchwise.engine.kv.transfers import Load
from branchwise.engine.runtime.jobs import Reading, Span

PASS, ORDER = b"p", b"o"  # the first byte of a message to the ranks


def pack_spans(spans: Sequence[Span]) -> bytes:
    numbers = array("i")
    for span in spans:
        write, moved = span.write, (span.load.fetch, span.load.first, *span.load.pages) if span.load else ()
        for part in ((write.start, span.observed), write.tokens, write.pages, write.copy or (), span.taps, moved):
            numbers.append(len(part))
            numbers.extend(part)
    return numbers.tobytes()


def unpack_spans(data: bytes) -> list[Span]:
    numbers = iter(array("i", data))
    parts = [list(islice(numbers, length)) for length in numbers]
    spans = []
    for (start, observed), tokens, pages, copy, taps, moved in (parts[at : at + 6] for at in range(0, len(parts), 6)):
        write = Write(tokens, start, pages, (copy[0], copy[1]) if copy else None)
        spans.append(Span(write, observed, tuple(taps), Load(moved[0], moved[1], moved[2:]) if moved else None))
    return spans


def pack_readings(readings: Sequence[Reading], reduce_seconds: float) -> bytes:
    states = torch.stack([reading.state for reading in readings]).cpu()
    pooled = [reading.features for reading in readings if reading.features is not None]
    features = torch.from_numpy(np.concatenate(pooled)) if pooled else torch.zeros(1)
    return save({"states": states, "features": features, "seconds": torch.tensor([reduce_seconds], dtype=torch.double)})


def unpack_readings(data: bytes, spans: Sequence[Span], device: torch.device) -> tuple[list[Reading], float]:
    tensors = load(data)
    rows = iter(tensors["features"].numpy())
    readings = [
        Reading(state.clone(), np.stack([next(rows) for _ in span.taps]) if span.taps and span.observed else None)
        for state, span in zip(tensors["states"].to(device), spans, strict=True)
    ]
    return readings, float(tensors["seconds"])
