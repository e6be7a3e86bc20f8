"""safetensors files with a checksum in their metadata, where other libraries ignore it."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tutee.system.errors import InputError, TrainingError, first_line

_KEY = "tutee_crc32"


class TensorFile(NamedTuple):
    """What one file holds."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the tensors' bytes, in the order of their names."""
    value = 0
    for _, tensor in sorted(tensors.items()):
        as_bytes = tensor.cpu().contiguous().view(-1).view(torch.uint8)
        value = zlib.crc32(as_bytes.numpy().data, value)
    return value


def save_checked(tensors: Mapping[str, Tensor], file: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write the tensors with their checksum. Equal tensors and metadata give equal files."""
    metadata = {**(metadata or {}), _KEY: str(checksum(tensors))}
    try:
        safetensors.torch.save_file(dict(tensors), file, metadata)
    except safetensors.SafetensorError as error:
        raise TrainingError(f"cannot write {file}: {first_line(error)}") from None
    _sort_metadata(file)


def _sort_metadata(file: Path) -> None:
    """safetensors writes the metadata in a random order."""
    with file.open("r+b") as stored:
        size = int.from_bytes(stored.read(8), "little")
        header = json.loads(stored.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        stored.seek(8)
        stored.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))


def load_checked(file: Path, remedy: str) -> TensorFile:
    """Read a file, or refuse it as damaged with the advice `remedy`.

    A file without a checksum, as the first release and other programs write them, is taken as it is.
    """
    try:
        with safetensors.safe_open(file, "pt") as stored:
            # Copies, as Windows cannot replace or delete a file while a tensor maps it.
            tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
            found = TensorFile(tensors, stored.metadata() or {})
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} is missing or damaged ({first_line(error)}); {remedy}") from None
    if _KEY in found.metadata and found.metadata[_KEY] != str(checksum(found.tensors)):
        raise InputError(f"{file} is damaged: its weights fail their checksum; {remedy}")
    return found
