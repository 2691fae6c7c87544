"""Speculative decoding: drafts tokens from the n-grams of a request's prompt and tree, to be verified in idle rows.

A draft is accepted only if it equals the token that seeded sampling gives, so it changes only a search's speed.
"""

from array import array
from collections.abc import Sequence

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Request, ScheduledChunk

_LENGTHS = (6, 4, 3, 2, 1)  # n-gram context lengths. The longest match predicts the token
_IDLE_ROWS = 8  # a pass of up to this many rows takes little longer than reading the weights
_ROW_COST = 0.15  # as a fraction of a pass. A draft must be likelier than this, and more so in a shared pass
_MEMORY = 64  # predictions in the moving average of the acceptance rate
_MOST_GRAMS = 2**18  # per tree. A full table is rebuilt

Grams = dict[bytes, int]


class Drafter:
    """Tracks acceptance on every sampled token, drafted or not, so it backs off and resumes at no cost in rows."""

    def __init__(self, cache: TreeCache, most: int) -> None:
        self._cache, self.most = cache, most
        self._chances = dict.fromkeys(_LENGTHS, 0.5)  # the acceptance rate by context length

    def learn(self, request: Request, position: int, token: int) -> None:
        """Updates the n-grams and acceptance rates with the token sampled at `position` of the request's branch."""
        grams, context = request.usage.grams, request.branch.between(max(0, position - _LENGTHS[0]), position)
        if not 0 < len(grams) < _MOST_GRAMS:
            grams.clear()
            known = request.branch.between(max(0, position - _MOST_GRAMS // (2 * len(_LENGTHS))), position)
            for end in range(1, len(known)):
                _record(grams, known[max(0, end - _LENGTHS[0]) : end], known[end])
        if found := _predict(grams, context):
            length, predicted = found
            self._chances[length] += ((predicted == token) - self._chances[length]) / _MEMORY
        _record(grams, context, token)

    def draft(
        self, batch: Sequence[tuple[Sequence[Request], ScheduledChunk]], most_rows: int
    ) -> dict[Request, list[ScheduledChunk]]:
        """Appends drafts to the branches that have no pending tokens after the batch. Returns a chunk per token."""
        idle, drafted = min(_IDLE_ROWS, most_rows) - sum(chunk.end - chunk.start for _, chunk in batch), {}
        for (request, *duplicates), chunk in batch if idle > 0 else ():
            branch = request.branch
            if duplicates or not request.checker or request.checker.masks or branch.pending:
                continue
            tokens = self._guess(request, min(idle, self.most), _ROW_COST * len(batch))
            if tokens and self._cache.fits(branch, len(tokens)):
                self._cache.append(branch, tokens)
                copy = self._cache.extend(branch, len(tokens))
                assert copy is None, "the branch wrote its last page in this very pass"
                request.usage.computed, request.observe_from = request.usage.computed + len(tokens), branch.size
                drafted[request] = [
                    ScheduledChunk(
                        branch,
                        at,
                        at + 1,
                        array("i", [token]),
                        chunk.observed + at + 1 - chunk.end,
                        chunk.taps,
                        chunk.state,
                    )
                    for at, token in enumerate(tokens, chunk.end)
                ]
                idle -= len(tokens)
        return drafted

    def _guess(self, request: Request, most: int, least_chance: float) -> list[int]:
        context = request.branch.between(max(0, request.branch.size - _LENGTHS[0]), request.branch.size)
        tokens: list[int] = []
        chance = 1.0
        while len(tokens) < most and (found := _predict(request.usage.grams, context)):
            if (chance := chance * self._chances[found[0]]) < least_chance:
                break
            tokens.append(found[1])
            context.append(found[1])
        return tokens


def _predict(grams: Grams, context: "array[int]") -> tuple[int, int] | None:
    """Returns the length of the longest known context, and the token that last followed it."""
    for length in _LENGTHS:
        if length <= len(context) and (token := grams.get(context[-length:].tobytes())) is not None:
            return length, token
    return None


def _record(grams: Grams, context: "array[int]", token: int) -> None:
    for length in _LENGTHS:
        grams[context[-length:].tobytes()] = token
