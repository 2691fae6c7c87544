"""What a run of `tune` will try, on which problems, and what that may cost. No model is loaded for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from branchwise.engine.data.dataset import digest
from branchwise.engine.errors import InputError
from branchwise.engine.files import short_digest
from branchwise.engine.generators import identify
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.algorithms import Adaptive
from branchwise.engine.tuning.candidates import SEARCHES
from branchwise.engine.tuning.race import POOL_SHARES, Rules
from branchwise.flows.config.settings import Settings
from branchwise.flows.evaluate import Families, trained_on_by_any
from branchwise.flows.resources.inputs import load_problems, plugin_digest, rows_digest
from branchwise.flows.resources.verifiers import locate_verifier, verifier_digest
from branchwise.flows.tune.setups import each_setup, with_later_changes

_PROBLEMS = 200  # to choose on, unless that is set
_USUAL_SHARE = 0.2  # of prompt.max_tokens, that a solution takes


@dataclass(frozen=True)
class Plan:
    settings: Settings
    setups: dict[str, Settings]
    training: list[Problem]
    test: list[Problem]
    seen: Families  # that a given verifier was trained on

    @property
    def rules(self) -> Rules:
        settings, search = self.settings, self.settings.algorithm
        budget = (settings.tune.undecided or {}).get("budget")
        cap = settings.tune.max_tokens or self._tokens(2, max)
        return Rules(settings.choose, settings.tune.solutions, cap, None if search == Adaptive() else search, budget)

    @property
    def estimated_tokens(self) -> int:
        return min(self.rules.cap, self._tokens(_USUAL_SHARE, geometric_mean))

    @property
    def cost(self) -> str:
        return (
            f"Trying {', '.join(self.setups)} on up to {len(self.training)} training problems, and confirming on up to "
            f"{len(self.test)} test problems. If none stops early, that samples about {self.estimated_tokens:,} "
            f"tokens. It samples at most {self.rules.cap:,}: tune.max_tokens sets that cap."
        )

    def digests(self) -> dict[str, str | None]:
        """Returns what a resumed run must share, beside its settings."""
        problems, setups = [*self.training, *self.test], self.setups.values()
        files = [(identify(own.model), verifier_digest(own, locate_verifier(own))) for own in setups]
        return {
            "data_digest": digest(problems),
            "rows_digest": rows_digest(self.settings, problems),
            "plugins": plugin_digest(self.settings, "grader"),
            "models_digest": short_digest(json.dumps(files).encode()),
            "limit": str(self.settings.choose) or None,
        }

    def _tokens(self, share: float, usual: Callable[[list[int]], float]) -> int:
        """Adds up the greedy solutions, the samples, and the test side's runs.

        A solution takes `share` of prompt.max_tokens. `usual` gives that limit for the setups that get samples.
        """
        longest = [own.prompt.max_tokens for own in self.setups.values()]
        pool = self.settings.tune.solutions * usual(longest)
        training = sum(longest) + pool * sum(POOL_SHARES[: len(longest)])
        return round(share * (len(self.training) * training + len(self.test) * (usual(longest) + pool)))


def prepare(settings: Settings) -> Plan:
    """Raises now what the settings and the files would raise later."""
    if settings.data.split not in (None, "test"):
        raise InputError("tune chooses on one split and confirms on the other. Leave data.split unset.")
    if type(settings.algorithm) not in SEARCHES.values():
        raise InputError(
            f"tune replays searches of whole solutions ({', '.join(SEARCHES)}), and {settings.search_name} is none. "
            "Leave out search, or compare budgets of this one with `evaluate --multirun`."
        )
    settings = with_later_changes(settings)
    training, test = load_problems(settings, "train", settings.tune.problems), load_problems(settings, "test")
    training = training[: settings.tune.problems or settings.data.limit or _PROBLEMS]
    setups = each_setup(settings, [*training, *test])
    if settings.choose.max_gflop and any(own.model.url or own.verifier.url for own in setups.values()):
        raise InputError("A server's FLOPs are not known. Limit it by choose.max_tokens or choose.max_latency.")
    seen = trained_on_by_any(setups.values())
    training, test_left = ([each for each in side if family(each.question) not in seen()] for side in (training, test))
    if not (training and test_left):
        raise InputError(
            "The verifier was trained on all the problems of a side. Leave it out, or give other problems."
        )
    return Plan(settings, setups, training, test, seen)
