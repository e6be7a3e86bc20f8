"""Keeping BatchNorm from following the batch."""

import contextlib
from collections.abc import Iterator

from torch import nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def fix_statistics(network: nn.Module) -> None:
    """Normalise by the stored statistics, and leave them as they are. A layer that stores none gets 0 and 1."""
    for module in network.modules():
        if isinstance(module, _BATCH_NORMS) and module.running_mean is None:
            like = next(network.parameters())
            module.running_mean = like.new_zeros(module.num_features)
            module.running_var = like.new_ones(module.num_features)
        if getattr(module, "running_mean", None) is not None:
            module.training = False  # Not `eval`, which would reach the dropout inside timm's norm layers.


@contextlib.contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back afterwards, since `train` would release the statistics that were fixed."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def follows_the_batch(network: nn.Module) -> bool:
    """Whether some layer normalises by the statistics of its micro-batch."""
    return any(module.training and getattr(module, "running_mean", None) is not None for module in network.modules())
