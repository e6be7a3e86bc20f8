"""Addresses of remote data. Their credentials are set aside on the way in, so that nothing can store or print them."""

import os
import re
from typing import Any

from tutee.system.errors import InputError

_URL = re.compile(r"([a-z][a-z0-9+]+://)([^/]*@)?([^?]*)(\?.*)?", re.IGNORECASE | re.DOTALL)
SECRETS: dict[str, tuple[str, str]] = {}
"""The user and password, and the query, by the address or the pattern that they came with."""
SPAN = re.compile(r"\{(\d{1,20})\.\.(\d{1,20})\}")
"""Shards' numbers, as in shard-{000..127}.tar."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_URL.fullmatch(path))


def lasting_path(path: str) -> str:
    """As it is found from any working folder."""
    return path if is_url(path) else os.path.abspath(path)


def without_secrets(path: Any) -> Any:
    if not (isinstance(path, str) and (parts := _URL.fullmatch(path))):
        return path
    scheme, user, place, query = parts.groups("")
    if re.match(r"[^/]*:[^/]*[^/\d][^/]*/.*@", place):
        raise InputError("the password in an address has a '/'; write it as %2F, or use the environment's credentials")
    if (user or query) and not scheme.lower().startswith("http"):
        raise InputError(f"{scheme} addresses take no password and no '?'; use the environment's credentials, and '*'")
    if user or query:
        SECRETS[scheme + place] = user, query
    return scheme + place


def _covers(pattern: str, url: str) -> bool:
    found = re.fullmatch(r"(\d+)".join(map(re.escape, SPAN.split(pattern)[::3])), url)
    spans = zip(found.groups(), SPAN.findall(pattern), strict=True) if found else None
    return spans is not None and all(int(first) <= int(number) <= int(last) for number, (first, last) in spans)


def with_secrets(url: str) -> str:
    user, query = next((SECRETS[pattern] for pattern in reversed(SECRETS) if _covers(pattern, url)), ("", ""))
    return url.replace("://", f"://{user}", 1) + query
