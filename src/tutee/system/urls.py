"""Addresses of remote data. Their credentials are set aside on the way in, so that nothing can store or print them."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from tutee.system.errors import InputError

SPAN = re.compile(r"\{(\d{1,20})\.\.(\d{1,20})\}")
"""A span of shards' numbers, as in shard-{000..127}.tar."""
_SCHEME = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)  # One letter would be a drive on Windows.


class Credentials(NamedTuple):
    """The parts of an address that may be secret. Either may be empty."""

    user_and_password: str
    query: str


SECRETS: dict[str, Credentials] = {}
"""The credentials that were set aside, by the address or the pattern that they came with."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


def lasting_path(path: str) -> str:
    """Return a path or an address by which the same file is found from any working folder."""
    return path if is_url(path) else os.path.abspath(path)


def split_url(url: str) -> SplitResult:
    """Return the parts of an address. A '#' counts as part of a name."""
    try:
        return urlsplit(url, allow_fragments=False)
    except ValueError:  # Its message would quote the password.
        raise InputError("an address has a host or a password that cannot be read; percent-encode it") from None


def without_secrets(path: Any) -> Any:
    """Return an address without its user, password and query, which go into `SECRETS`. Anything else is kept."""
    if not is_url(path):
        return path
    parts = split_url(path)
    if _has_split_password(parts):
        raise InputError(
            "the password in an address has a '/' or a '?'; write it as %2F or %3F, "
            "or use the environment's credentials"
        )
    if "@" not in parts.netloc and "?" not in path:
        return path
    if not parts.scheme.startswith("http"):
        raise InputError(
            f"{parts.scheme}:// addresses take no password and no '?'; use the environment's credentials, and '*'"
        )
    user_and_password, _, host = parts.netloc.rpartition("@")
    public = parts._replace(netloc=host, query="").geturl()
    SECRETS[public] = Credentials(user_and_password, parts.query)
    return public


def _has_split_password(parts: SplitResult) -> bool:
    """A '/' or a '?' in a password ends the host early, and the start of the password would pass for a port."""
    if "@" not in parts.path + parts.query:
        return False
    if not parts.path:
        return True
    try:
        _ = parts.port
    except ValueError:
        return True
    return False


def with_secrets(url: str) -> str:
    """Return an address with the credentials that were last given for it, or for a pattern that covers it."""
    for pattern, credentials in reversed(SECRETS.items()):
        if _covers(pattern, url):
            parts = split_url(url)._replace(query=credentials.query)
            if credentials.user_and_password:
                parts = parts._replace(netloc=f"{credentials.user_and_password}@{parts.netloc}")
            return parts.geturl()
    return url


def _covers(pattern: str, url: str) -> bool:
    """Return whether `url` is `pattern` with a number from each of its spans."""
    between_spans = SPAN.split(pattern)[::3]
    found = re.fullmatch(r"(\d+)".join(map(re.escape, between_spans)), url)
    if found is None:
        return False
    numbers = map(int, found.groups())
    spans = SPAN.findall(pattern)
    return all(int(first) <= number <= int(last) for number, (first, last) in zip(numbers, spans, strict=True))
