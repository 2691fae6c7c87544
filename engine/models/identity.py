"""One digest of all that decides a model's output: weights, config, tokenizer, template and generation settings."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import file_digest
from pathlib import Path

from branchwise.engine.files import short_digest
from branchwise.engine.models.cache import DiskCache
from branchwise.engine.models.checkpoint import Weights, base_of, file_version, find_file, loading

_SETTINGS = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "adapter_config.json"),
)
_SLOW_TOKENIZER = "tokenizer.model", "vocab.json", "merges.txt"  # read only where there is no tokenizer.json
_REMEMBERED_BYTES = 2**24  # a smaller file is quick to hash, and can change twice within one tick of its clock


def model_identity(name: str, weights: bool = True) -> str:
    """Returns the same digest for a hub id and for a copy in any folder. An adapter's covers its base too."""
    with loading(name):
        paths = [path for source in dict.fromkeys([base_of(name), name]) for path in _settings(source)]
        stored = Weights(name) if weights else None
        return digest_files([*paths, *(filter(None, (*stored.paths, stored.adapter)) if stored else ())])


def _settings(name: str) -> list[Path]:
    tokenizer = ("tokenizer.json",) if find_file(name, "tokenizer.json") else _SLOW_TOKENIZER
    return [path for file in (*_SETTINGS, *tokenizer) if (path := find_file(name, file))]


def digest_files(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor() as threads:
        return short_digest(json.dumps(list(threads.map(lambda path: (path.name, _sha256(path)), paths))).encode())


def _sha256(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):  # the hub's cache has hashed it
        return real.name
    if real.stat().st_size < _REMEMBERED_BYTES:
        return _hash(real)
    return str(DiskCache("hashes").remember((str(real), file_version(real)), partial(_hash, real)))


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
