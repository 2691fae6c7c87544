"""How each family of reward models lays out its input, and where its head is. Training and scoring share these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.models.model import Model
from branchwise.engine.models.tokenizer import Tokenizer


class Layout(Protocol):
    def __call__(
        self, tokenizer: Tokenizer, question: str, steps: Sequence[str], separator: str, first: int = 1
    ) -> list[int]:
        """Tokens that end where the last step's score is read. `first` is the number of the first step."""


_QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


def _trl(tokenizer: Tokenizer, question: str, steps: Sequence[str], separator: str, first: int = 1) -> list[int]:
    after = tokenizer.encode(separator)
    return tokenizer.encode_start(question) + [token for step in steps for token in tokenizer.encode(step) + after]


def _qwen(tokenizer: Tokenizer, question: str, steps: Sequence[str], separator: str, first: int = 1) -> list[int]:
    tag = tokenizer.hf.get_added_vocab().get("<extra_0>")
    if tag is None:
        raise InputError(
            "The format qwen marks steps with <extra_0>, which this tokenizer lacks. Check verifier.format."
        )
    opening = tokenizer.encode_chat(
        [{"role": "system", "content": _QWEN_SYSTEM}, {"role": "user", "content": question}]
    )
    return opening + [token for step in steps for token in (*tokenizer.encode(step), tag)]


def _math_shepherd(
    tokenizer: Tokenizer, question: str, steps: Sequence[str], separator: str, first: int = 1
) -> list[int]:
    lines = [f"Step {number}: {step} \u043a\u0438" for number, step in enumerate(steps, first)]
    return tokenizer.encode_start(f"{question} " + "\n".join(lines))


def _rlhflow(tokenizer: Tokenizer, question: str, steps: Sequence[str], separator: str, first: int = 1) -> list[int]:
    turns = [turn for step in (f"{question} {steps[0]}", *steps[1:]) for turn in (("user", step), ("assistant", "+"))]
    return tokenizer.encode_chat([{"role": role, "content": content} for role, content in turns[:-1]])


def _skywork(tokenizer: Tokenizer, question: str, steps: Sequence[str], separator: str, first: int = 1) -> list[int]:
    """Each line ends in a newline token, and so does a blank line between two steps."""
    newline, lines = tokenizer.encode("\n")[-1], ("\n" * max(1, separator.count("\n"))).join(steps).split("\n")
    return tokenizer.encode_start(f"{question}\n") + [
        token for line in lines for token in (*tokenizer.encode(line), newline)
    ]


@dataclass(frozen=True)
class Format:
    name: str
    layout: Layout
    head: tuple[str, ...]  # linear layers with a ReLU between them; none if it reads the logits of - and +
    classes: int = 2
    aggregation: str = "min"  # from the scores of steps to that of a solution

    def continuation(self, tokenizer: Tokenizer, number: int, step: str, separator: str) -> list[int] | None:
        """The tokens that step `number`, from 2 on, adds to those before it. None if it would change them.

        Every layout ends a step in a fixed mark, so a stand-in for the earlier text gives the same tokens.
        """
        before, after = (self.layout(tokenizer, "a", steps, separator, number - 1) for steps in (["a"], ["a", step]))
        return after[len(before) :] if after[: len(before)] == before else None


FORMATS = {
    entry.name: entry
    for entry in (
        Format("trl", _trl, ("score",)),
        Format("qwen", _qwen, ("score.0", "score.2")),
        Format("math_shepherd", _math_shepherd, ()),
        Format("rlhflow", _rlhflow, (), aggregation="mean"),
        Format("skywork", _skywork, ("v_head.summary",), classes=1),
    )
}


class ScoreHead:
    """From final hidden states to the log-odds that a step is good. Always fp32: in bf16, sigmoid(6.5) is 1."""

    def __init__(self, form: Format, model: Model, tokenizer: Tokenizer, width: int, device: torch.device) -> None:
        self._layers: list[tuple[Tensor, Tensor | None]] = []
        self._logits: Callable[[Tensor], Tensor] | None = None
        self.parameters = 0
        read, misfit = model.tensors.extra, f"The head of {model.name} does not fit the format {form.name}"
        if not form.head:
            others = (f"{name}.weight" for other in FORMATS.values() for name in other.head)
            if found := next((key for key in others if read(key) is not None), None):
                raise InputError(f"{misfit}, which reads token logits: it has {found}. Check verifier.format.")
            self._logits = model.logits_of([tokenizer.encode(sign)[-1] for sign in "-+"], device)
        for name in form.head:
            weight, bias = read(f"{name}.weight"), read(f"{name}.bias")
            if weight is None:
                raise InputError(f"{misfit}: it has no {name}.weight. Check verifier.format.")
            if weight.shape[1:] != (width,) or (name == form.head[-1] and len(weight) != form.classes):
                raise InputError(f"{misfit}: {name}.weight has shape {tuple(weight.shape)}. Check verifier.format.")
            bias = None if bias is None else bias.to(device, torch.float32, copy=True)
            self._layers.append((weight.to(device, torch.float32, copy=True), bias))
            self.parameters += weight.numel() + (0 if bias is None else len(bias))
            width = len(weight)

    def __call__(self, states: Tensor) -> Tensor:
        if states.is_cpu and len(states) > 1:  # so that the rest of the batch cannot change a score's last bits
            return torch.cat([self(state) for state in states.split(1)])
        x = self._logits(states.float()) if self._logits else states.float()
        for index, (weight, bias) in enumerate(self._layers):
            x = torch.nn.functional.linear(x.relu() if index else x, weight, bias)
        return x[:, 0] if x.shape[1] == 1 else x[:, 1] - x[:, 0]
