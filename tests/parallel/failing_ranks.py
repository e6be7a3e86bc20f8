"""Ranks that fail. They import little, so that they start quickly."""

import os
import signal
import time

import torch

from tutee.parallel.world import joined


def divide_by_zero_on_rank_one():
    with joined(torch.device("cpu")) as world:
        return 1 / (1 - world.rank), world.gather(None)


def kill_rank_one_slowly():
    """Its connections close before it is gone, as they may for a large process."""
    with joined(torch.device("cpu")) as world:
        world.gather(None)
        if world.first:
            raise RuntimeError("Connection closed by peer")
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
