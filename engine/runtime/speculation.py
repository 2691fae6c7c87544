"""Speculative decoding: drafts tokens from the n-grams of a request's prompt and tree, to be verified in idle rows.

A draft is accepted only if it equals the token that seeded sampling gives, so it changes only a search's speed.
"""

from array import array
from weakref import WeakKeyDictionary

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Plan, Request, TreeUsage

_LENGTHS = (6, 4, 3, 2, 1)  # n-gram context lengths. The longest match predicts the token
_IDLE_ROWS = 8  # a pass of up to this many rows takes little longer than reading the weights
_ROW_COST = 0.15  # as a fraction of a pass. A draft must be likelier than this, and more so in a shared pass
_MEMORY = 64  # predictions in the moving average of the acceptance rate
_MOST_GRAMS = 2**18  # per tree. A full table is rebuilt

Grams = dict[bytes, int]  # the token that last followed each context


class Drafter:
    """Tracks acceptance on every sampled token, drafted or not, so it backs off and resumes at no cost in rows."""

    def __init__(self, cache: TreeCache, most: int) -> None:
        self._cache, self.most = cache, most
        self._chances = dict.fromkeys(_LENGTHS, 0.5)  # the acceptance rate by context length
        self._grams: WeakKeyDictionary[TreeUsage, Grams] = WeakKeyDictionary()

    def learn(self, request: Request, position: int, token: int) -> None:
        """Updates the n-grams and acceptance rates with the token sampled at `position` of the request's branch."""
        grams = self._grams_of(request)
        context = request.branch.between(max(0, position - _LENGTHS[0]), position)
        if not 0 < len(grams) < _MOST_GRAMS:
            grams.clear()
            known = request.branch.between(max(0, position - _MOST_GRAMS // (2 * len(_LENGTHS))), position)
            for end in range(1, len(known)):
                _record(grams, known[max(0, end - _LENGTHS[0]) : end], known[end])
        if found := _predict(grams, context):
            length, predicted = found
            self._chances[length] += ((predicted == token) - self._chances[length]) / _MEMORY
        _record(grams, context, token)

    def draft(self, plan: Plan, most_rows: int) -> None:
        """Fills the plan's idle rows with drafts, for the decodes that it brings up to date and that share no rows."""
        if (idle := min(_IDLE_ROWS, most_rows) - len(plan.tokens)) <= 0:
            return
        shared, least_chance = {first for _, first in plan.duplicates}, _ROW_COST * len(plan)
        for request, pooled in list(zip(plan.requests, plan.pooled, strict=True)):
            branch, start = request.branch, request.branch.size
            if not request.checker or request.checker.masks or branch.pending or request in shared:
                continue
            tokens = self._guess(request, min(idle - plan.drafts, self.most), least_chance)
            if tokens and self._cache.fits(branch, len(tokens)):
                self._cache.append(branch, tokens)
                copy = self._cache.extend(branch, len(tokens), len(request.unconfirmed) + len(tokens))
                assert copy is None, "the branch wrote its last page in this very pass"
                for count in range(1, len(tokens) + 1):  # a chunk each, since any may be the last that is confirmed
                    plan.add(request, start + count - 1, start + count, pooled + count)
                plan.drafts += len(tokens)
                request.usage.computed, request.observed = request.usage.computed + len(tokens), branch.size

    def _grams_of(self, request: Request) -> Grams:
        return self._grams.setdefault(request.usage.part_of or request.usage, {})

    def _guess(self, request: Request, most: int, least_chance: float) -> list[int]:
        """Returns the tokens that are likely enough to come next. Behind a placeholder, it must guess that one too."""
        grams, unread = self._grams_of(request), len(request.unconfirmed)
        end = request.branch.size - unread
        context = request.branch.between(max(0, end - _LENGTHS[0]), end)
        tokens: list[int] = []
        chance = 1.0
        while len(tokens) < unread + most and (found := _predict(grams, context)):
            if (chance := chance * self._chances[found[0]]) < least_chance:
                break
            tokens.append(found[1])
            context.append(found[1])
        return tokens[unread:]


def _predict(grams: Grams, context: "array[int]") -> tuple[int, int] | None:
    """Returns the length of the longest known context, and the token that last followed it."""
    for length in _LENGTHS:
        if length <= len(context) and (token := grams.get(context[-length:].tobytes())) is not None:
            return length, token
    return None


def _record(grams: Grams, context: "array[int]", token: int) -> None:
    for length in _LENGTHS:
        grams[context[-length:].tobytes()] = token
