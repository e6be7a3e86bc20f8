"""A pass of a trained model over the training images, whose result the run stores so that a resume has the same."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tutee.data.sources.source import Source
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet, FeatureTable
from tutee.features.extractor import Extractor
from tutee.features.network import FeatureSpec
from tutee.features.placement import Placement
from tutee.parallel.world import World
from tutee.system import terminal
from tutee.system.errors import InputError
from tutee.system.files import replacing_file
from tutee.system.stored import Format
from tutee.system.tensor_files import load_checked, save_checked


def read_or_compute(file: Path, name: str, kind: Format, world: World, compute: Callable[[], Tensor]) -> Tensor:
    """Return the tensor `name` of the file. If that is missing or damaged, all ranks compute it, and it is stored."""

    def read() -> Tensor | None:
        try:
            stored = load_checked(file, "")
        except InputError:
            return None
        kind.upgrade(stored.metadata, file)
        return stored.tensors[name]

    def write() -> None:
        with replacing_file(file) as draft:
            save_checked({name: computed}, draft, kind.metadata())

    stored = world.on_first(read)
    if stored is not None:
        return stored
    computed = compute()
    world.on_first(write)
    return computed


def features_on_all_ranks(
    activity: str,
    backbone: Backbone,
    spec: FeatureSpec,
    source: Source,
    numbers: np.ndarray,
    world: World,
    workers: int,
) -> FeatureTable:
    """Share the images among the ranks, and give each the fp16 features of all that can be read, in order."""
    own_images = CropSet(source, numbers, backbone.preprocessing, workers).share(world.rank, world.size)
    extractor = Extractor(backbone, Placement((world.device,), workers), spec, cached=True)
    with terminal.counting(activity, len(own_images)) as advance:
        own_share = extractor.table(own_images, advance)

    in_fp16 = own_share._replace(values=own_share.values.half())  # That is all that the cache keeps of them.
    shares = [share for share in world.gather(in_fp16) if len(share.numbers)]
    if not shares:
        raise InputError(f"{backbone.name} can read no image of {source.location}")
    readable = np.concatenate([share.numbers for share in shares])
    order = np.argsort(readable)
    return FeatureTable(readable[order], torch.cat([share.values for share in shares])[order])
