"""Shares an audit among the ranks of a job."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .._signals import comes_from_signal_handler
from .._text import printable
from .error_text import describe_error

Part = TypeVar("Part")


def place_in(group: Any) -> tuple[int, int]:
    """Return this process's rank in the group, and the number of ranks."""
    if group is None:
        return 0, 1
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "process_group must be a group that this rank belongs to, such as torch.distributed.group.WORLD, "
            f"not {printable(repr(group), 80)}."
        )
    return dist.get_rank(group), dist.get_world_size(group)


def gather(read_part: Callable[[], Part], group: Any, *, size: int | None) -> list[Part]:
    """Return every rank's part. If one rank fails, all raise, so that none is left waiting for it."""
    if group is None:
        return [read_part()]
    sizes = _all_gather(size, group)
    if len(set(sizes)) > 1:
        raise ValueError(f"All ranks must pass the same dataset, but its lengths on the ranks are {sizes}.")
    try:
        part = read_part()
    except Exception as error:
        if not comes_from_signal_handler(error):  # The program's handler must not wait for the other ranks.
            _all_gather((None, describe_error(error)), group)
        raise
    outcomes = _all_gather((part, None), group)
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"The audit failed on rank {dist.get_global_rank(group, rank)}, with {failure}")
    return [part for part, _ in outcomes]


def _all_gather(value: object, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
