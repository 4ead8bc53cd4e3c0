"""This process's place in a distributed job. Nothing here asks another rank, or imports torch."""

import os
import platform
import sys
from typing import Any

from .._text import printable

# What torchrun, Slurm and the MPI launchers call the number of processes.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def _place() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks, or None for a job of one process."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        own, world_size = distributed.get_rank(), distributed.get_world_size()
    else:
        variables = (os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", ""))
        own, world_size = map(int, variables) if all(map(str.isdecimal, variables)) else (0, 1)
    return (own, world_size) if world_size > 1 else None


def is_one_of_several() -> bool:
    """Return whether this process has peers, which may be waiting for it."""
    return _place() is not None or any(os.environ.get(name, "1") not in ("", "1") for name in _WORLD_SIZE_VARIABLES)


def rank_number() -> int | None:
    """Return this process's rank, or None for a job of one process."""
    place = _place()
    return place[0] if place else None


def rank() -> str | None:
    """Return a message's `rank` row, such as `3 of 8, on node-2`, or None for a job of one process."""
    place = _place()
    return printable(f"{place[0]} of {place[1]}, on {platform.node()}") if place else None
