"""From the `verifier` section to a verifier."""

from dataclasses import asdict, replace

from branchwise.engine.errors import InputError
from branchwise.engine.generators import identify
from branchwise.engine.search.decision import require_fit
from branchwise.engine.search.verifier import Confidence, Verifier
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import base_task
from branchwise.engine.verifiers.judge import Judge
from branchwise.engine.verifiers.product import OwnVerifier, Product
from branchwise.engine.verifiers.public_tests import PublicTests
from branchwise.engine.workers.verifier_client import VerifierWorkers
from branchwise.flows.config.plugins import instantiate_subclass
from branchwise.flows.config.reference import VerifierRef, locate
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.verifier import VerifierSettings
from branchwise.flows.resources.launch import launch
from branchwise.flows.resources.models import cached, load_judge, load_referenced


def locate_verifier(settings: Settings) -> VerifierRef | None:
    if not settings.verifier.stored:
        return None
    found = locate(settings.verifier.uri or f"models:/{settings.registered_name}@champion", settings.model)
    require_fit(settings.task, asdict(settings.prompt), found.training)  # the alias may have moved
    return found


def open_verifier(settings: Settings, stored: VerifierRef | None) -> Verifier | None:
    if settings.verifier.kind == "none":
        return None
    first = open_verifier_workers(settings, stored) or _open(settings.verifier, stored, settings)
    factors = [_open(each, _reference(each, settings), settings) for each in settings.verifier.factors]
    return Product(first, *factors) if factors else first


def open_verifier_workers(settings: Settings, stored: VerifierRef | None) -> VerifierWorkers | None:
    if not ((count := settings.verifier.workers) and stored and stored.separate):
        return None
    config = {"verifier": asdict(replace(settings.verifier, uri=stored.source)), "cluster": asdict(settings.cluster)}
    start = launch(config, count + (settings.replicas or 1))
    return cached("verifier workers", (start, stored.digest), lambda: VerifierWorkers(count, start))


def trained_factors(settings: Settings) -> list[VerifierRef]:
    return [stored for each in settings.verifier.factors if (stored := _reference(each, settings))]


def verifier_digest(settings: Settings, stored: VerifierRef | None) -> str | None:
    """Digests the files of the verifier and its factors, if they have any."""
    sections = settings.verifier, *settings.verifier.factors
    digests = [each.digest for each in (stored, *trained_factors(settings)) if each]
    digests += [identify(each.judge_model) for each in sections if each.kind == "judge" and each.uri]
    return ", ".join(digests) or None


def _reference(factor: VerifierSettings, settings: Settings) -> VerifierRef | None:
    return locate(str(factor.uri), settings.model) if factor.stored else None


def _open(options: VerifierSettings, stored: VerifierRef | None, settings: Settings) -> Verifier:
    if stored:
        return load_referenced(stored, options)
    if options._target_:
        return OwnVerifier(instantiate_subclass("verifier", options.own_sections[0], Verifier))
    if options.kind == "judge":
        return Judge(load_judge(options) if options.uri else None, options.criteria)
    if options.kind == "tests":
        if not isinstance(code := base_task(settings.active_task), Code):
            raise InputError("verifier=tests runs programs. Set task=code.")
        return PublicTests(code)
    return Confidence()
