"""The cache bus: KV pages on a Valkey or Redis server, shared by every process that runs the same model."""

import os
import re
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from branchwise.engine.credentials import BUS_VARIABLE, split_credentials
from branchwise.engine.kv.offload.host import Data

if TYPE_CHECKING:
    from redis import Redis

FORMAT_VERSION = 1
_TIMEOUT_SECONDS = 2
_LIFE_SECONDS = 24 * 3600
_TRUST_SECONDS = 600  # how long a sent page is assumed to be there. Sending it again renews its TTL
_MOST_TRUSTED = 2**20
_REQUEST_BYTES = 2**23
_CHECKSUM_BYTES = 4


class BusStore:
    """A `PageStore` on Redis. `namespace` identifies everything but the tokens that determines a page's bytes."""

    def __init__(self, url: str, namespace: str, page_bytes: int, warn: Callable[[str], None]) -> None:
        self._url, self._credentials = split_credentials(url)
        self.name = f"The cache bus at {self._url} (kv.bus)"
        self._prefix, self._page_bytes, self._warn = f"branchwise:{FORMAT_VERSION}:{namespace}:", page_bytes, warn
        self._trusted: dict[bytes, float] = {}

    def holds(self, key: bytes) -> bool:
        return self._trusted.get(key, 0.0) > time.monotonic()

    def get(self, keys: Sequence[bytes]) -> list[Data]:
        pages: list[Data] = []
        try:
            for start in range(0, len(keys), step := max(1, _REQUEST_BYTES // self._page_bytes)):
                some = keys[start : start + step]
                values: Any = self._client.mget([self._name(key) for key in some])
                for key, value in zip(some, values, strict=True):
                    if (page := self._checked(key, value)) is None:
                        return pages
                    pages.append(page)
            return pages
        finally:
            self._trust(keys[: len(pages)])
            for key in keys[len(pages) :]:
                self._trusted.pop(key, None)

    def put(self, pages: Mapping[bytes, bytes]) -> None:
        for key, data in pages.items():
            self._client.set(self._name(key), self._checksum(key, data) + data, ex=_LIFE_SECONDS)
        self._trust(list(pages))

    def clear(self) -> None:
        self._trusted.clear()

    @cached_property
    def _client(self) -> "Redis":
        try:
            from redis import Redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise RuntimeError("it needs redis-py: pip install 'branchwise[bus]'") from None
        user, _, password = (self._credentials or os.environ.get(BUS_VARIABLE, "")).partition(":")
        return Redis.from_url(
            re.sub("^valkey", "redis", self._url),
            username=unquote(user) or None,
            password=unquote(password) or None,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )

    def _name(self, key: bytes) -> str:
        return self._prefix + key.hex()

    def _checksum(self, key: bytes, page: Data) -> bytes:
        """Covers the key too, so that an intact page under the wrong key counts as damaged."""
        return zlib.crc32(page, zlib.crc32(self._name(key).encode())).to_bytes(_CHECKSUM_BYTES)

    def _checked(self, key: bytes, value: bytes | None) -> Data | None:
        if value is None:
            return None
        page = memoryview(value)[_CHECKSUM_BYTES:]
        if len(page) == self._page_bytes and value.startswith(self._checksum(key, page)):
            return page
        self._warn(f"{self.name} has a damaged page, which is computed again.")
        return None

    def _trust(self, keys: Sequence[bytes]) -> None:
        if len(self._trusted) > _MOST_TRUSTED:
            self._trusted.clear()
        self._trusted |= {key: time.monotonic() + _TRUST_SECONDS for key in keys if not self.holds(key)}
