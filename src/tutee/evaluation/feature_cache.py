"""A trained model's features, kept in the cache by the model and the image."""

import contextlib
import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tutee.data.preprocess import Preprocessing, read_crops
from tutee.data.sources.source import Source
from tutee.evaluation.features import Encoder, model_encoder
from tutee.model_io.pretrained import Pretrained
from tutee.system.devices import inference_is_fast, inference_precision
from tutee.system.errors import TrainingError
from tutee.system.files import cache_file

_CACHE_FAULTS = (OSError, sqlite3.Error)  # A cache that is missing, full, locked or damaged only costs time.


def _sealed(key: bytes, feature: bytes) -> bytes:
    """SQLite does not notice damage within a value."""
    return feature + zlib.crc32(key + feature).to_bytes(4)


class CachedFeatures:
    """Features are rounded to fp16 whether or not the cache had them, so that the result does not depend on it."""

    def __init__(self, model: Pretrained, preprocessing: Preprocessing, device: torch.device) -> None:
        self.model, self.preprocessing, self.device = model, preprocessing, device
        self.unreadable: dict[str, str] = {}
        identity = (
            model.checksum(),
            model.architecture,
            model.antialias,
            preprocessing,
            device.type,
            inference_precision.get(),
            inference_is_fast.get(),
        )
        self._file = cache_file("features-2", ascii(identity).encode(), ".sqlite")
        self._encoder: Encoder | None = None

    @contextlib.contextmanager
    def _table(self) -> Iterator[sqlite3.Connection]:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(self._file, timeout=5)) as table, table:
            table.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, feature BLOB)")
            yield table

    def _encode(self, crops: Tensor) -> np.ndarray:
        if self._encoder is None:
            model = self.model.create(self.preprocessing.size, self.preprocessing.pixel_format.channels)
            self._encoder = model_encoder(model.to(self.device), self.preprocessing)
        features = self._encoder(crops).half()
        if not features.isfinite().all():
            raise TrainingError(f"{self.model.name} gives features that are not finite")
        return features.numpy()

    def _batch(self, crops: Tensor) -> np.ndarray:
        keys, found = [hashlib.sha256(crop.numpy().tobytes()).digest()[:16] for crop in crops], {}
        with contextlib.suppress(*_CACHE_FAULTS), self._table() as table:
            rows = table.execute(f"SELECT * FROM features WHERE image IN ({','.join('?' * len(keys))})", keys)
            found = {key: x for key, x in rows if type(x) is type(key) is bytes and x == _sealed(key, x[:-4])}
        if not found.keys() >= set(keys):  # The whole batch, since a product's last bit depends on its shape.
            made = {key: _sealed(key, x.tobytes()) for key, x in zip(keys, self._encode(crops), strict=True)}
            with contextlib.suppress(*_CACHE_FAULTS), self._table() as table:
                table.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", made.items())
            found |= made
        return np.stack([np.frombuffer(found[key][:-4], np.float16) for key in keys])

    def of(
        self, source: Source, numbers: np.ndarray, workers: int, advance: Callable[[int], None]
    ) -> tuple[np.ndarray, Tensor]:
        """The numbers of the readable images, and their features."""
        read, features = [np.empty(0, np.int64)], []
        for crops in read_crops(source, numbers, self.preprocessing, workers):
            self.unreadable |= crops.unreadable
            if len(crops.numbers):
                read.append(crops.numbers)
                features.append(self._batch(crops.pixels))
            advance(len(crops.numbers) + len(crops.unreadable))
        return np.concatenate(read), torch.from_numpy(np.concatenate(features)) if features else torch.empty(0)
