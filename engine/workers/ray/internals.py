"""All that we use of Ray's private API. It imports Ray late, since Ray reads its variables when it is imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def without_api_server() -> Iterator[None]:
    """With no dashboard and no usage statistics, Ray's API server still asks cloud metadata addresses where it is.

    No setting stops that. Neither it nor the autoscaler's monitor has a part in placing actors.
    """
    from ray._private.node import Node

    with patch.object(Node, "start_api_server"), patch.object(Node, "start_monitor"):
        yield


def free_resources_by_node() -> list[dict[str, float]]:
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())
