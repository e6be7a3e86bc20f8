"""Where derived data is kept between runs. Anything in it may be deleted at any time between them."""

import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path


def cache_file(kind: str, identity: bytes, suffix: str) -> Path:
    root = os.environ.get("TUTEE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutee"
    return Path(root) / kind / (hashlib.sha256(identity).hexdigest()[:32] + suffix)


def store(target: Path, write: Callable[[Path], None]) -> None:
    """Several ranks may store the same entry at once, so each writes its own draft."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_stem(f".{uuid.uuid4().hex}")
    try:
        write(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
