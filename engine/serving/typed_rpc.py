"""Lets RPC handlers take and return typed records, which travel as JSON."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic import validate_call
from pydantic_core import to_jsonable_python

from branchwise.engine.ipc.rpc import Handlers

Method = Callable[..., Awaitable[Any]]


def typed(*methods: Method) -> Handlers:
    """Returns a handler for each method, under its name. Arguments are parsed by the method's annotations."""
    return {method.__name__: partial(_call, validate_call(method)) for method in methods}


async def _call(method: Method, /, **arguments: Any) -> Any:
    return to_jsonable_python(await method(**arguments))
