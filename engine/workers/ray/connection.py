"""Makes this process a driver of Ray: of the cluster at an address, or of one that it starts for itself."""

import logging
import os
import secrets
import socket
import tempfile
from typing import Any

from branchwise.engine.errors import InputError, WorkerError, first_line
from branchwise.engine.workers.ray.internals import without_api_server

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 80 * 2**20  # the least that Ray takes is 75 MiB, and nothing of ours goes there
# Ray reads these when it is imported.
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: a node that it starts binds loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
}
_DEFAULTS = {
    "RAY_COLOR_PREFIX": "0",
    # Ray's default retries take many minutes on an address that is not Ray's.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": str(_CONNECT_SECONDS),
    "RAY_gcs_server_request_timeout_seconds": "15",
}


def join(address: str | None) -> None:
    """Joins Ray, or starts it if `address` is None. Call it on the main thread, before anything imports Ray."""
    if address is None:
        # Without a token, any user of this machine could run code through Ray.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        try:
            start_head()
        except Exception as error:  # Ray raises plain exceptions
            raise WorkerError(f"Ray does not start: {first_line(error).rstrip('.')}. Try cluster=local.") from None
        return
    os.environ |= _DEFAULTS | dict(os.environ) | _VARIABLES
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        _init(address)
    except Exception as error:
        cause = first_line(error.__cause__ or error).rstrip(".")
        remedy = "Check cluster.address, and that this machine is a node of that cluster"
        raise InputError(f"Cannot join Ray at {address}: {cause}. {remedy}.") from None


def start_head(**options: Any) -> str:
    """Starts a one-node cluster on loopback, which ends with this thread. Returns its address."""
    os.environ |= _VARIABLES | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    with without_api_server():
        options |= {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
        return _init("local", _temp_dir=tempfile.gettempdir(), **options)


def _init(address: str, **options: Any) -> str:
    import ray

    return str(ray.init(address, logging_level=logging.ERROR, **options).address_info["gcs_address"])
