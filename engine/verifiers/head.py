"""A linear head on the generator's own hidden states: no second model, and no second cache."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from scipy.special import expit

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import atomic_write
from branchwise.engine.search.generator import Capability, Generator
from branchwise.engine.search.node import Node
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.verifiers.card import Card

HEAD_FILE = "head.safetensors"


def encode(node: Node) -> NDArray[np.float32]:
    """Returns a head's input: the tapped layers' mean over the solution so far, and then over this step alone."""
    total = np.zeros(1, np.float32) if node.path_features is None else node.path_features
    path = np.ravel(total / np.float32(max(1, node.path_pooled)))
    own = path if node.features is None or not node.pooled else np.ravel(node.features) / np.float32(node.pooled)
    return np.stack([path, own])


def choose_layers(generator: Generator, wanted: tuple[int, ...] | None) -> tuple[int, ...]:
    """Defaults to the layer 70% of the way up, where right and wrong solutions differ most."""
    generator.require(Capability.WEIGHTS, "A head")
    depth = generator.model.layers
    layers = wanted or (max(1, round(0.7 * depth)),)
    if not all(1 <= layer <= depth for layer in layers):
        raise InputError(f"train.layers must be from 1 to {depth} for {generator.name}, not {list(layers)}.")
    return layers


class Tap(Verifier):
    """Makes a search collect the mean outputs of these layers, and scores nothing."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        self.taps = layers

    async def score(self, node: Node) -> None:
        return None


class Linear(NamedTuple):
    weight: NDArray[np.float32]
    bias: float

    def chance(self, encoding: NDArray[np.float32]) -> float:
        """The weights may cover only the start of the input, which is the mean over the solution."""
        return float(expit(float((encoding.ravel()[: len(self.weight)] * self.weight).sum()) + self.bias))

    def tensors(self, prefix: str = "") -> dict[str, NDArray[np.float32]]:
        return {f"{prefix}weight": self.weight, f"{prefix}bias": np.array([self.bias], np.float32)}

    @classmethod
    def among(cls, tensors: Mapping[str, NDArray[np.float32]], prefix: str = "") -> "Linear":
        return cls(tensors[f"{prefix}weight"], float(tensors[f"{prefix}bias"][0]))


class Head(Verifier):
    """`path` gives the chance that the solution ends right, and `step` the chance that this step is right."""

    def __init__(self, card: Card, path: Linear, step: Linear | None = None) -> None:
        self.card, self.path, self.step = replace(card, outputs=2 if step else 1), path, step
        self.taps, self.aggregation, self.trained_on = card.layers, self.card.aggregation, frozenset(card.trained_on)
        self.threshold, self.trained_under = card.threshold, (card.training,)

    async def score(self, node: Node) -> float | None:
        return self.path.chance(encode(node)) if node.is_step and node.path_pooled else None

    def soundness(self, node: Node) -> float | None:
        return self.step.chance(encode(node)) if self.step and node.is_step and node.path_pooled else None

    def check(self, generator: Generator) -> None:
        if generator.fingerprint != self.card.generator_fingerprint:
            raise InputError(
                f"This head was trained on the generator {self.card.generator}, and {generator.name} has other "
                "weights. Use that generator, or train a head for this one with `branchwise train-prm`."
            )

    def save(self, folder: Path) -> None:
        with atomic_write(folder) as scratch:
            self.card.save(scratch)
            save_file(self.path.tensors() | (self.step.tensors("step_") if self.step else {}), scratch / HEAD_FILE)

    @classmethod
    def load(cls, folder: Path, card: Card) -> "Head":
        try:
            tensors = load_file(folder / HEAD_FILE)
            return cls(card, Linear.among(tensors), Linear.among(tensors, "step_") if card.outputs == 2 else None)
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"{folder / HEAD_FILE} is damaged or missing: {first_line(error)}.") from None
