"""How the generator is asked, and where its steps and solutions end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import yaml

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.models.tokenizer import Message


@dataclass(frozen=True)
class Example:
    question: str
    solution: str


@dataclass(frozen=True)
class Prompt:
    system: str | None = None
    examples: tuple[Example, ...] = ()
    step_separator: str = "\n"
    final_step: str | None = None  # a whole step that matches this regular expression ends the solution
    max_step_tokens: int = 64
    max_steps: int = 12
    max_tokens: int = 192  # of one solution

    def __post_init__(self) -> None:
        limits = {"max_step_tokens": self.max_step_tokens, "max_steps": self.max_steps, "max_tokens": self.max_tokens}
        require_positive("prompt", **limits)
        if not self.step_separator:
            raise InputError("prompt.step_separator is empty. Give the text that ends a step.")
        try:
            re.compile(self.final_step or "")
        except re.error as error:
            raise InputError(f"prompt.final_step is not a regular expression: {error}.") from None

    @classmethod
    def preset(cls, name: str) -> "Prompt":
        """One of the prompts that the command line offers as `prompt=NAME`."""
        files = {
            file.name.removesuffix(".yaml"): file for file in (resources.files("branchwise.conf") / "prompt").iterdir()
        }
        if name not in files:
            raise InputError(f"There is no prompt called {name!r}. Choose from {', '.join(sorted(files))}.")
        fields = yaml.safe_load(files[name].read_text(encoding="utf-8"))
        return cls(**{**fields, "examples": tuple(Example(**example) for example in fields["examples"])})

    def messages(self, question: str, history: Sequence[Message] = ()) -> list[Message]:
        """`history` has a conversation's earlier turns. Its system turns take the place of this prompt's."""
        system = "\n\n".join(turn["content"] for turn in history if turn["role"] == "system") or self.system
        turns = [("system", system)] if system else []
        for example in self.examples:
            turns += [("user", example.question), ("assistant", example.solution)]
        turns += [(turn["role"], turn["content"]) for turn in history if turn["role"] != "system"]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", question)]]
