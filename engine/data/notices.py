"""What a user is told about how a file was read."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(maxsize=4096)
def notify(message: str) -> None:
    """Says a thing once, though a run reads its file several times."""
    log.warning("%s", message)
