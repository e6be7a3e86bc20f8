"""Where features are extracted."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Placement:
    """Some devices, which take turns with the batches, and the number of processes that decode images for them."""

    devices: tuple[torch.device, ...]
    workers: int = 0

    @property
    def device(self) -> torch.device:
        """The device for everything but the backbone's passes."""
        return self.devices[0]
