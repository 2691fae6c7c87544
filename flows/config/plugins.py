"""A user's own algorithm, task, grader or verifier, named in the config by `_target_`."""

import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import short_digest
from branchwise.flows.config.validation import validate


def instantiate(
    section: str, config: Mapping[str, Any], arguments: int, asynchronous: bool = False
) -> Callable[..., Any]:
    """Makes the section's class from its other settings, or binds them to its function after its `arguments`."""
    options = dict(config)
    target = str(options.pop("_target_", None))
    found = locate(section, target)
    if not (
        isinstance(found, type)
        or (inspect.isfunction(found) and (inspect.iscoroutinefunction(found) or not asynchronous))
    ):
        kind = "an async" if asynchronous else "a"
        raise InputError(f"{section}._target_ must name a class or {kind} function, not {target}.")
    with _fitting(section, target):
        if isinstance(found, type):
            made: Any = validate(found, options, section) if is_dataclass(found) else found(**options)
        else:
            made = partial(found, **options)
        inspect.signature(made).bind(*[None] * arguments)
    return made  # type: ignore[no-any-return]


def instantiate_subclass(section: str, config: Mapping[str, Any], base: type) -> Any:
    """Makes an instance from the section's other settings."""
    options = dict(config)
    found = locate(section, target := str(options.pop("_target_")))
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{section}._target_ must name a subclass of branchwise.engine.{base.__name__}, not {target}.")
    with _fitting(section, target):
        return validate(found, options, section) if is_dataclass(found) else found(**options)


def digest(*configs: Mapping[str, Any]) -> str:
    """Digests these sections, and the user's files that they name. A run is not resumed after either changes."""
    names = [str(config.get("_target_")).rpartition(".")[0] for config in configs]
    files = [getattr(sys.modules.get(name), "__file__", None) for name in names if not name.startswith("branchwise.")]
    sources = b"".join(Path(file).read_bytes() for file in files if file)
    own = [config for name, config in zip(names, configs, strict=True) if not name.startswith("branchwise.")]
    return short_digest(json.dumps(own, sort_keys=True).encode() + sources)


@contextmanager
def _fitting(section: str, target: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The {section} settings do not fit {target}: {error}.") from None


def locate(section: str, target: str) -> Any:
    """Imports `target`, from an installed module or else from a file in the current folder."""
    name = target.partition(".")[0]
    try:
        file = Path(f"{name}.py")
        if name.isidentifier() and name not in sys.modules and not find_spec(name) and file.is_file():
            _import_file(name, file)
        return get_object(target)
    except Exception as error:  # the user's module can raise anything
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise InputError(f"{section}._target_={target} cannot be imported: {cause}. Write FILE_STEM.NAME.") from None


def _import_file(name: str, file: Path) -> None:
    """Imports a file without putting its folder on the path, where its neighbours could shadow libraries."""
    spec = spec_from_file_location(name, file.absolute())
    assert spec is not None and spec.loader is not None  # noqa: PT018
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
