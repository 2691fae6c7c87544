"""Every use of Ray's private API. Ray is imported late, since it reads its environment variables on import."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def without_api_server() -> Iterator[None]:
    """Disables Ray's API server, which queries cloud metadata addresses even with no dashboard or usage statistics.

    No setting stops that. Also disables the autoscaler's monitor. Neither has a part in placing actors.
    """
    from ray._private.node import Node

    with patch.object(Node, "start_api_server"), patch.object(Node, "start_monitor"):
        yield


def free_resources_by_node() -> list[dict[str, float]]:
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())
