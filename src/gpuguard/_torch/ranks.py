"""This process's place in a distributed job. Nothing here asks another rank."""

import os
import socket

import torch

from .._text import printable

# What torchrun, Slurm and the MPI launchers call the number of processes.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_one_of_several() -> bool:
    """Return whether this process has peers, which may be waiting for it."""
    if _has_process_group() and torch.distributed.get_world_size() > 1:
        return True
    return any(os.environ.get(name, "1") not in ("", "1") for name in _WORLD_SIZE_VARIABLES)


def rank() -> str | None:
    """Return a message's `rank` row, such as `3 of 8, on node-2`, or None for a job of one process."""
    if _has_process_group():
        own = str(torch.distributed.get_rank())
        world_size = str(torch.distributed.get_world_size())
    else:
        own = os.environ.get("RANK", "")
        world_size = os.environ.get("WORLD_SIZE", "1")
    if not own or world_size == "1":
        return None
    return printable(f"{own} of {world_size}, on {socket.gethostname()}")
