"""Keeps the credentials in a URL out of messages and stored configs."""

import re
from urllib.parse import parse_qsl, quote, urlencode

from branchwise.engine.errors import InputError

BUS_VARIABLE = "BRANCHWISE_BUS_AUTH"  # USER:PASSWORD, as a URL would have them
KEY_VARIABLE = "BRANCHWISE_API_KEY"  # not a setting, since settings are logged
MODEL_KEY_VARIABLE, VERIFIER_KEY_VARIABLE = "BRANCHWISE_MODEL_API_KEY", "BRANCHWISE_VERIFIER_API_KEY"  # of servers


def require_plain_url(setting: str, url: str | None, variable: str) -> None:
    """The message leaves out the URL, which may hold a password."""
    if url is not None and not re.fullmatch(r"https?://[^\s@?#]+", url):
        raise InputError(f"{setting} must be like http://HOST:PORT/v1. Give a key in {variable}, not in it.")


def redact(text: str) -> str:
    """Without the credentials of any URL in it. People leave `/` and `@` unescaped in a password."""
    return re.sub(r"(?<=://)(?!/)\S*@|(?<=password=)[^&\s]*", "", text)


def split_credentials(url: str) -> tuple[str, str]:
    """The URL without them, and USER:PASSWORD or nothing. They may come before the host, or in the query."""
    query = ""
    if found := re.search(r"\?(\w+=.*)", url):
        url, query = url[: found.start()], found[1]
    scheme, separator, rest = url.partition("://")
    before, _, place = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    options, (user, _, password) = dict(parse_qsl(query)), before.partition(":")
    user, password = (
        quote(options.pop(key, ""), "") or own for key, own in (("username", user), ("password", password))
    )
    bare = f"{scheme}{separator}{place}?{urlencode(options)}".removesuffix("?")
    return bare, f"{user}:{password}" if user or password else ""
