"""From plain config to a frozen dataclass, with one message for the first mistake."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from branchwise.engine.errors import InputError

T = TypeVar("T")

_RULES = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


def validate(kind: type[T], fields: Mapping[str, Any], *section: str) -> T:
    try:
        # Inside a list, because pydantic takes no config for a dataclass at the top.
        return TypeAdapter(list[kind], config=_RULES).validate_python([fields])[0]  # type: ignore[valid-type]
    except ValidationError as error:
        fault = error.errors()[0]
    if isinstance(own := fault.get("ctx", {}).get("error"), InputError):
        raise own
    key = ".".join(map(str, [*section, *fault["loc"][1:]]))
    if fault["type"] == "unexpected_keyword_argument":
        raise InputError(f"There is no setting {key}. `--cfg job` lists the settings.")
    if fault["type"] == "missing":
        raise InputError(f"The setting {key} is missing from the config. Add it.")
    wanted = "Input should be a list, as in [A,B]" if fault["type"] == "tuple_type" else fault["msg"]
    raise InputError(f"{key} cannot be {fault['input']!r:.80}. {wanted}.")
