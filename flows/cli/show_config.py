"""The flags that print something about the config, and run nothing."""

import os
import re
from collections.abc import Collection

from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.compose import Source, to_yaml
from branchwise.flows.config.hydra_runner import HydraRunner


def main(invocation: Invocation) -> None:
    given = invocation.arguments
    if given.info:
        invocation.hydra.inspect("--info", given.info)
    elif given.cfg != "job" or given.package or invocation.hydra.settings:
        package = ["--package", given.package] if given.package else []
        invocation.hydra.inspect("--cfg", given.cfg, *package, *["--resolve"] * given.resolve)
    else:  # always resolved
        print("---\n".join(map(to_yaml, invocation.compose(given.overrides))), end="")


def complete(action: str, commands: Collection[str]) -> None:
    """Hydra's tab completion, which knows nothing of the command word. The shell passes its line in COMP_LINE."""
    if action.startswith("query="):
        typed = re.fullmatch(r"(\s*\S+)\s*(\S*)(.*)", os.environ.get("COMP_LINE", "branchwise"), re.DOTALL)
        if typed and not typed[3]:
            print(
                *(name for name in commands if name.startswith(typed[2])), sep="\n" if action == "query=fish" else " "
            )
            return
        os.environ["COMP_LINE"] = typed[1] + typed[3] if typed else ""
    HydraRunner(Source(), []).complete(action)
