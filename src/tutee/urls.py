"""Addresses of remote data. Their credentials are set aside on the way in, so that nothing can store or print them."""

import re
from typing import Any

from tutee.errors import InputError

_URL = re.compile(r"([a-z][a-z0-9+]+://)([^/]*@)?([^?]*)(\?.*)?", re.IGNORECASE | re.DOTALL)
SECRETS: dict[str, tuple[str, str]] = {}
"""The user and password, and the query, by the fixed start of the address that they came with."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_URL.fullmatch(path))


def without_secrets(path: Any) -> Any:
    if not (isinstance(path, str) and (parts := _URL.fullmatch(path))):
        return path
    scheme, user, place, query = parts.groups("")
    if re.match(r"[^/]*:[^/]*[^/\d][^/]*/.*@", place):
        raise InputError("the password in an address has a '/'; write it as %2F, or use the environment's credentials")
    if user or query:
        SECRETS[re.split(r"[{*]", scheme + place)[0]] = user, query
    return scheme + place


def with_secrets(url: str) -> str:
    starts = [start for start in SECRETS if url.startswith(start)]
    user, query = SECRETS[max(starts, key=len)] if starts else ("", "")
    return url.replace("://", f"://{user}", 1) + query
