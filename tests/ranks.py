"""Real processes over gloo, started once and handed one function after another."""

import multiprocessing
import os
import tempfile
import traceback

import torch
from torch import distributed as dist

from tests.support import CPU, perturbed_method, resolved_for
from tutee.parallel.choose import make_plan
from tutee.parallel.layout import plan_layout
from tutee.parallel.world import joined
from tutee.training.build import step_inputs
from tutee.training.step import TrainStep


def _serve(rank, size, store, pipe):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(size)}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size):
        self.size, self.processes = size, []

    def _start(self):
        context, self.folder = multiprocessing.get_context("forkserver"), tempfile.TemporaryDirectory()
        context.set_forkserver_preload([__name__])  # torch is then imported once, and not by each rank.
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        for rank, pipe in enumerate(theirs):
            self.processes.append(
                context.Process(target=_serve, args=(rank, self.size, f"{self.folder.name}/store", pipe))
            )
            self.processes[-1].start()

    def __call__(self, function, *arguments):
        """The first rank's result. After a failure the ranks may be out of step, so they are replaced."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results = {}
        while len(results) < self.size:
            ready = multiprocessing.connection.wait([pipe for pipe in self.pipes if pipe not in results], timeout=240)
            for fine, value, pipe in [(*pipe.recv(), pipe) for pipe in ready] or [(False, "the ranks hung", None)]:
                if not fine:
                    self.close()
                    raise AssertionError(value)
                results[pipe] = value
        return results[self.pipes[0]]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def train_step_on(world, resolved):
    method = perturbed_method(resolved)
    return TrainStep(make_plan(method, world, plan_layout(method, CPU)))


def trained_on_ranks(data, settings, steps=range(3, 6), start=None, poison=None):
    """The state after some steps, from `start` if given. The last rank that loads gets NaN images at step `poison`."""
    resolved = resolved_for(data, settings)
    with joined(CPU) as world:
        train_step = train_step_on(world, resolved)
        if start:
            train_step.load_state({name: torch.from_numpy(value) for name, value in start.items()})
        plan, inputs = train_step.plan, list(step_inputs(resolved, train_step.plan, steps, 0))
        if poison and plan.replica == plan.layout.replicas - 1:
            batch = inputs[poison - steps.start][0]
            batch.pixels = {name: pixels * torch.nan for name, pixels in batch.pixels.items()}
        for step, (batch, upcoming) in zip(steps, inputs, strict=True):
            assert train_step.step(step, batch, upcoming).skipped == (step == poison)
        return {name: value.numpy() for name, value in train_step.state().items()}
