"""`rollback`: gives @champion back to the version that held it before."""

from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.settings import Settings
from branchwise.flows.tracking.registry import CHAMPION_FP8, Registry, resolve


def main(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        _roll_back(settings)


def _roll_back(settings: Settings) -> None:
    uri = settings.verifier.uri
    registry = Registry(resolve(uri).name if uri else settings.registered_name)
    old, new = registry.roll_back()
    print(f"@champion is now {new.uri}, in place of version {old.number}.")
    if child := registry.aliased(CHAMPION_FP8):
        print(f"@{CHAMPION_FP8} is {child.uri}.")
    print("A deployment keeps its release. To change that too, run `branchwise deploy rollback`.")
