"""`--cfg job`: prints the config of each job, and runs nothing."""

from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.compose import to_yaml


def main(invocation: Invocation) -> None:
    print("---\n".join(map(to_yaml, invocation.compose(invocation.arguments.overrides))), end="")
