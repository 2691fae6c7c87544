"""Whether a function's result is the expected one."""

import cmath
import json
from typing import Any

from .wildcards import refuse_wildcards

TOLERANCE = 1e-6
TAGS = {"$tuple": tuple, "$set": set, "$complex": complex}  # {"$tuple": [1, 2]} is what JSON has no word for


def check_against_reference(job: dict[str, Any], names: dict[str, Any]) -> None:
    """Calls the program and the reference on each input. Each gets its own copy, which it may change."""
    own: dict[str, Any] = {"__name__": "reference"}
    exec(job["reference"], own)
    function, reference = names[job["function"]], own[job["function"]]
    for arguments in job["inputs"]:
        expected = reference(*json.loads(arguments, object_hook=_untag))
        result = refuse_wildcards(function(*json.loads(arguments, object_hook=_untag)))
        if job["compare"] == "truth":
            result, expected = bool(result), bool(expected)
        elif job["compare"] == "set":
            result, expected = set(result), set(expected)
        if not is_close(result, expected, job["tolerance"] or TOLERANCE):
            raise AssertionError(f"the results differ on {arguments:.100}")
        del result, expected  # they may be large


def is_close(result: Any, expected: Any, tolerance: float = TOLERANCE) -> bool:
    """Tests for equality, except that floats, at any depth, may differ by `tolerance` or by one part in 10 million."""
    if result == expected:
        return True
    if isinstance(expected, float | complex) and isinstance(result, int | float | complex):
        try:
            both_nan = cmath.isnan(result) and cmath.isnan(expected)
            return both_nan or cmath.isclose(result, expected, rel_tol=1e-7, abs_tol=tolerance)
        except OverflowError:
            return False
    if isinstance(expected, dict) and isinstance(result, dict):
        return result.keys() == expected.keys() and all(is_close(result[k], expected[k], tolerance) for k in expected)
    if any(isinstance(result, kind) and isinstance(expected, kind) for kind in (list, tuple)):
        pairs = zip(result, expected, strict=False)
        return len(result) == len(expected) and all(is_close(one, other, tolerance) for one, other in pairs)
    return False


def _untag(value: dict[str, Any]) -> Any:
    tag = next(iter(value), None)
    return TAGS[tag](value[tag]) if tag in TAGS else value
