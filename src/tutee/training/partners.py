"""Finding each training image's neighbours by the starting weights, for a method that pairs them."""

import math

import numpy as np
import torch
from torch import Tensor

from tutee.data.preprocess import Preprocessing
from tutee.evaluation.neighbourhoods import pooled_is_clearest
from tutee.features.backbone import Backbone
from tutee.features.components import GRAPH_COMPONENTS, Components
from tutee.features.crops import FeatureTable
from tutee.features.neighbours import nearest_others
from tutee.parallel.world import World
from tutee.runs.folder import RunFolder
from tutee.system.devices import inferring_in
from tutee.system.migrations import STORED_NEIGHBOURS
from tutee.training.resolve import ResolvedRun
from tutee.training.stored_pass import features_on_all_ranks, read_or_compute

PASS_SHARE = 0.2
"""The most that the search may take of a time budget."""
_BLOCK = 50_000  # Neighbours are sought within runs of so many images, which bounds the memory and suits shards.


def stored_neighbours(resolved: ResolvedRun, run: RunFolder, world: World, workers: int) -> Tensor:
    """Return the (images, neighbours) numbers among the images that are trained on. All ranks must call it."""
    return read_or_compute(
        run.neighbours, "neighbours", STORED_NEIGHBOURS, world, lambda: _compute(resolved, world, workers)
    )


def _compute(resolved: ResolvedRun, world: World, workers: int) -> Tensor:
    init = resolved.inputs.init
    assert init and resolved.partners
    source = resolved.trained_on
    runtime = resolved.settings.runtime
    count = resolved.partners.neighbours
    start = Backbone(init, Preprocessing.of(resolved.settings).showing_all(resolved.settings.views.size))

    spec = start.all_depths
    neighbours = torch.arange(len(source))[:, None].repeat(1, count)  # An image that has none is its own.
    for numbers in np.array_split(np.arange(len(source)), math.ceil(len(source) / _BLOCK)):
        with inferring_in(runtime.precision, runtime.fast):
            table = features_on_all_ranks("Finding neighbours", start, spec, source, numbers, world, workers)
        found = world.on_first(lambda table=table: _nearest(table, start.width, count, world.device))  # type: ignore[misc]
        neighbours[table.numbers, : found.shape[1]] = found
    return neighbours.int()


def _nearest(table: FeatureTable, pooled_width: int, count: int, device: torch.device) -> Tensor:
    features = table.values
    if pooled_is_clearest(features, pooled_width):
        features = features[:, -pooled_width:]
    unit = Components.of(features, GRAPH_COMPONENTS).for_neighbours(features)
    rows = nearest_others(unit, count, device).rows
    # A neighbour that has nearer ones of its own is often of another class, so the image itself takes its place.
    own_rows = torch.arange(len(rows))[:, None]
    is_mutual = (rows[rows] == own_rows[:, :, None]).any(2)
    return torch.from_numpy(table.numbers)[rows.where(is_mutual, own_rows)]
