"""The marks by which a setting says once, on its dataclass field, whether it changes a result.

Resuming, comparing, replaying, releases and the model cache all read them. A field that holds a section can be marked
as a whole, or leave that to the section's own fields.
"""

from dataclasses import asdict, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

Decisive = Annotated[T, "decisive"]  # can change a result
Neutral = Annotated[T, "neutral"]  # changes only speed, memory or names, so a run can be resumed with another value
Loaded = Annotated[T, "loaded"]  # beside either of those: the generator must be loaded again for another value


@cache
def marks_of(kind: type) -> dict[str, tuple[Any, ...]]:
    """Returns each field's type, followed by its marks."""
    hints = get_type_hints(kind, include_extras=True)
    own = {each.name: hints[each.name] for each in fields(kind)}
    return {name: get_args(hint) if get_origin(hint) is Annotated else (hint,) for name, hint in own.items()}


def is_decisive(kind: Any, key: str) -> bool:
    """Says whether a key, such as `model.dtype`, can change a result. One with no mark is assumed to."""
    name, _, rest = key.partition(".")
    inner, *marks = marks_of(kind).get(name, (None,))
    if rest and is_dataclass(inner) and not {"decisive", "neutral"} & set(marks):
        return is_decisive(inner, rest)
    return "neutral" not in marks


def decisive(config: Any, kind: type | None = None) -> dict[str, Any]:
    """Returns the values that can change a result, of the fields that the base class `kind` has.

    A field at an empty default is left out, so that a new setting changes no digest until it is used.
    """
    found = {}
    for each in fields(kind or config):
        value = getattr(config, each.name)
        if is_decisive(type(config), each.name) and (value or value != each.default):
            found[each.name] = decisive(value) if is_dataclass(value) else _plain(value)
    return found


def loaded(config: Any) -> dict[str, Any]:
    """Returns the values that a loaded generator depends on."""
    kind: type = type(config)
    marks = marks_of(kind)
    return {name: value for name, value in asdict(config).items() if "loaded" in marks[name]}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]
