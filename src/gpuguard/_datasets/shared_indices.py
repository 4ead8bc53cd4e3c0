"""A set of indices that a DataLoader's workers share with the training process."""

import ctypes
import functools
import multiprocessing.context
import multiprocessing.sharedctypes
from typing import Any

_FLAG_COUNT = 2**20
_next_offset = 0


@functools.cache
def _process_flags() -> Any:
    """Return the flags that all sets share.

    They are never freed. multiprocessing would give their memory to the user's next shared value, while a child that
    outlives its dataset in the parent could still write to it.
    """
    return multiprocessing.sharedctypes.RawArray(ctypes.c_bool, _FLAG_COUNT)


class SharedIndices:
    """A set of a dataset's indices in shared memory.

    Past a million samples in all, several indices share a flag, so the set may claim one that was not added.
    """

    def __init__(self, size: int) -> None:
        global _next_offset
        self._size = max(size, 1)
        self._flags = _process_flags()
        self._offset = _next_offset
        _next_offset += size

    def add(self, index: int) -> None:
        self._flags[self._slot(index)] = True

    def __contains__(self, index: int) -> bool:
        return bool(self._flags[self._slot(index)])

    def _slot(self, index: int) -> int:
        return (self._offset + index % self._size) % _FLAG_COUNT

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started. Any other copy starts empty.
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        return SharedIndices, (self._size,), vars(self) if is_spawning else None
