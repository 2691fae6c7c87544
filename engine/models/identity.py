"""One digest of all that decides a model's output: weights, config, tokenizer, template and generation settings."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path

from branchwise.engine.files import short_digest
from branchwise.engine.models.checkpoint import Weights, find_file, loading

_SETTINGS = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
_SLOW_TOKENIZER = "tokenizer.model", "vocab.json", "merges.txt"  # read only where there is no tokenizer.json


def model_identity(name: str, weights: bool = True) -> str:
    """It is the same for a hub id and for a copy in any folder."""
    with loading(name):
        tokenizer = ("tokenizer.json",) if find_file(name, "tokenizer.json") else _SLOW_TOKENIZER
        paths = [path for file in (*_SETTINGS, *tokenizer) if (path := find_file(name, file))]
        return digest_files([*paths, *(Weights(name).paths if weights else ())])


def digest_files(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor() as threads:
        return short_digest(json.dumps(list(threads.map(lambda path: (path.name, _sha256(path)), paths))).encode())


def _sha256(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):  # the hub's cache has hashed it
        return real.name
    status = real.stat()
    return _hash(real, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _hash(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
