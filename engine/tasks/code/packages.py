"""Where the installed packages that tests import are, so that the sandbox can show those and no others."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata

_providers = cache(metadata.packages_distributions)


def locate(modules: Iterable[str]) -> dict[str, str]:
    """Returns, by name, the top-level files and folders of the distributions that provide the modules or that those
    require. A module that is not installed has none."""
    outside = set(modules) - sys.stdlib_module_names
    waiting = [name for module in outside for name in _providers().get(module, [])]
    seen, paths = set[str](), dict[str, str]()
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            own, required = _read(name)
            paths |= own
            waiting += required
    return paths


@cache
def _read(name: str) -> tuple[dict[str, str], list[str]]:
    with suppress(metadata.PackageNotFoundError):  # a requirement of another platform
        distribution = metadata.distribution(name)
        tops = {file.parts[0] for file in distribution.files or [] if not file.is_absolute()} - {"..", "__pycache__"}
        required = [re.split(r"[^\w.-]", each)[0] for each in distribution.requires or [] if "extra ==" not in each]
        return {top: str(distribution.locate_file(top)) for top in tops}, required
    return {}, []
