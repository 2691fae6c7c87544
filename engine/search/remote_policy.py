"""What the policies of outside servers share. They cache nothing, so a handle only says whether its node is pruned."""

from dataclasses import dataclass, field

from branchwise.engine.search.node import Node
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.result import Usage

SEEDS = 2**31 - 1  # llama.cpp's have 32 bits, and its last one means a random seed


@dataclass(eq=False, slots=True)
class _Handle:
    pruned: bool = False
    children: "list[_Handle]" = field(default_factory=list)  # with the steps that are still being written


def _handle_of(node: Node) -> _Handle:
    assert isinstance(node.handle, _Handle)
    return node.handle


class RemotePolicy(Policy):
    def __init__(self, seed: bytes, prompt_tokens: int) -> None:
        self.root, self._seed, self._prompt_tokens, self._discarded = _Handle(), seed, prompt_tokens, 0

    def evict(self, node: Node) -> None:
        pass

    def release(self, node: Node) -> None:
        handles = [_handle_of(node)]
        while handles:
            handle = handles.pop()
            handles += handle.children
            handle.pruned, handle.children = True, []

    def discard(self, node: Node) -> None:
        self.release(node)
        self._discarded += len(node.tokens)

    def cost(self) -> Usage:
        return Usage(self._prompt_tokens, None, recomputed_tokens=None, flops=None, discarded_tokens=self._discarded)

    @staticmethod
    def _new_handle(parent: Node) -> _Handle:
        _handle_of(parent).children.append(handle := _Handle(parent.pruned))
        return handle
