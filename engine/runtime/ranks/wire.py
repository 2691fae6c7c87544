"""Turns the records that pass between the driver and its ranks into JSON, and back."""

from base64 import b64decode, b64encode
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from branchwise.engine.runtime import batch, requests

_RECORDS = vars(requests) | vars(batch)


def encode(value: Any) -> Any:
    match value:
        case list():
            return [encode(each) for each in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case dict():
            return {"dict": [encode(list(pair)) for pair in value.items()]}
        case bytes():
            return {"bytes": b64encode(value).decode()}
        case np.ndarray():
            return {"array": encode(value.tobytes()), "dtype": value.dtype.str, "shape": value.shape}
        case _ if is_dataclass(value):
            kind = next(kind for kind in type(value).__mro__ if kind.__name__ in _RECORDS)  # all that a rank knows of
            own = {each.name: encode(getattr(value, each.name)) for each in fields(kind)}
            return {"record": kind.__name__, "fields": own}
    return value


def decode(value: Any) -> Any:
    match value:
        case list():
            return [decode(each) for each in value]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"bytes": text}:
            return b64decode(text)
        case {"array": data, "dtype": dtype, "shape": shape}:
            return np.frombuffer(decode(data), dtype).reshape(shape).copy()
        case {"record": name, "fields": own}:
            return _RECORDS[name](**{key: decode(each) for key, each in own.items()})
    return value
