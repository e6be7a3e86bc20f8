"""What a scheduler's and a machine's own environment say about the ranks of a job."""

import contextlib
import os
import re
import socket
import sys
from pathlib import Path

_ROUTES = Path("/proc/net/route")


def _first_host(hosts: str) -> str:
    """Return the first host of a Slurm list such as "gpu[007-009,012],other3"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_on(node: int, counts: str) -> int:
    """Return the number of tasks on a node, from a Slurm list such as "8(x2),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][node]


def adopt_slurm_tasks() -> None:
    """Make the tasks of a plain `srun` the ranks, by setting what torchrun would have set.

    The variables of the step are used, since a batch script's own shell has those of the job too.
    """
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(_tasks_on(int(env["SLURM_NODEID"]), env["SLURM_STEP_TASKS_PER_NODE"])),
    )
    env.setdefault("MASTER_ADDR", _first_host(env["SLURM_STEP_NODELIST"]))
    # Jobs and steps may share a machine. These ports lie below those that Linux hands out by itself.
    env.setdefault("MASTER_PORT", str(20000 + (31 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 12000))


def _interface_towards(host: str) -> str:
    """Return the network interface of the most specific route to a host.

    A host that knows itself only as 127.0.1.1 thus gets the default route.
    """
    address = int.from_bytes(socket.inet_aton(socket.gethostbyname(host)), sys.byteorder)
    routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    fitting = [route for route in routes if address & int(route[7], 16) == int(route[1], 16)]
    return max(fitting, key=lambda route: (int(route[7], 16).bit_count(), -int(route[6])))[0]


def choose_gloo_interface() -> None:
    """Tell gloo which network interface reaches the other machines.

    By default it listens on what the host's name resolves to, which is often a loopback address.
    """
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        with contextlib.suppress(OSError, KeyError, ValueError):
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_towards(os.environ["MASTER_ADDR"])
