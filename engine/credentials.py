"""Keeps the credentials in a URL out of messages and stored configs."""

import re
from urllib.parse import parse_qsl, quote, urlencode

BUS_VARIABLE = "BRANCHWISE_BUS_AUTH"  # USER:PASSWORD, as a URL would have them


def redact(text: str) -> str:
    """Without the credentials of any URL in it. People leave `/` and `@` unescaped in a password."""
    return re.sub(r"(?<=://)\S*@|(?<=[?&]password=)[^&\s]*", "", text)


def split_credentials(url: str) -> tuple[str, str]:
    """The URL without them, and USER:PASSWORD or nothing. One for a Unix socket may have them in its query."""
    scheme, separator, rest = url.partition("://")
    if not re.match(r"[^@]*[?&]password=", rest):
        credentials, _, place = rest.rpartition("@")
        return scheme + separator + place, credentials
    place, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    credentials = ":".join(quote(options.pop(key, ""), safe="") for key in ("username", "password"))
    return f"{place}?{urlencode(options)}".removesuffix("?"), credentials
