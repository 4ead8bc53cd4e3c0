"""Adds a note with the index and the file to an exception that a dataset's `__getitem__` raises."""

import contextlib
import dis
import functools
import inspect
import itertools
import operator
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch.utils.data import Subset

from .._diagnose.files import files
from .._diagnose.files.introspect import is_a
from .._diagnose.files.wrappers import find_row
from .._guard import Guard
from .._patch import Patches
from .._text import printable
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.loader import fetch_has_read_samples, loader_classes
from .sampler_indices import copy_index, copy_indices, list_indices

# With no colon after the name, it is not taken for a finding or for the explanation of a CUDA error.
_NOTE = "gpuguard saw this happen while the DataLoader read "

_patches = Patches()
_active_guard: Guard | None = None


class _WatchedIndices(list[Any]):
    """A batch's indices, which know which of them is being read."""

    __slots__ = ("_cursor",)

    @skipped_by_dynamo
    def __iter__(self) -> Iterator[Any]:
        self._cursor = list.__iter__(self)
        return self._cursor

    def current(self) -> list[Any]:
        """Return the index that was handed out last, or all of them if nothing has gone through the list."""
        cursor = getattr(self, "_cursor", None)
        return self.copy() if cursor is None else [self[-1 - operator.length_hint(cursor)]]


def install(guard: Guard) -> None:
    global _active_guard
    _active_guard = guard
    _, fetcher_class = loader_classes()
    _patches.replace(fetcher_class, "fetch", _wrap_fetch)


def remove() -> None:
    global _active_guard
    _active_guard = None
    _patches.restore()


def _wrap_fetch(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(original)
    @skipped_by_dynamo
    def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
        __tracebackhide__ = True
        indices = _watch(fetcher, possibly_batched_index)
        try:
            return original(fetcher, indices)
        except Exception as error:
            _add_note(error, fetcher, indices)
            raise

    return fetch


@hidden_from_dynamo
def _watch(fetcher: Any, indices: Any) -> Any:
    """Return watched indices, but only where no code of the user's will get to see them."""
    if _active_guard is None or type(indices) is not list:
        return indices
    state = vars(fetcher)
    if "_gpuguard_watches" not in state:
        state["_gpuguard_watches"] = False
        with _active_guard.contain_internal_errors():
            state["_gpuguard_watches"] = fetcher.auto_collation and _is_read_one_by_one(fetcher.dataset)
    return _WatchedIndices(indices) if state["_gpuguard_watches"] else indices


def _is_read_one_by_one(dataset: Any) -> bool:
    """Return True if torch's own code goes through a batch's indices, and reads one sample for each."""
    if type(dataset) is Subset:
        dataset = dataset.dataset
    # A wrapper's `__getattr__` may hand out the `__getitems__` of the dataset inside it.
    return all(inspect.getattr_static(dataset, name, None) is None for name in ("__getitems__", "__getattr__"))


@hidden_from_dynamo
def _add_note(error: Exception, fetcher: Any, indices: Any) -> None:
    if _active_guard is None or isinstance(error, StopIteration):
        return
    with _active_guard.contain_internal_errors():
        if _was_collating(error) or is_a(error, "gpuguard._datasets.judge", "TooManyBadSamplesError"):
            return
        if type(indices) is _WatchedIndices:
            indices = indices.current()
        copied = copy_indices(indices, is_batch=fetcher.auto_collation)
        suspects = copied if isinstance(copied, list) else [copied]
        if len(suspects) > 1:
            suspects = _being_read(error, fetcher.dataset, suspects) or suspects
        note = _describe(fetcher.dataset, suspects)
        # A frozen dataclass takes no note, and an exception that is raised again and again needs only one of each.
        if note and note not in vars(error).get("__notes__", ()):
            with contextlib.suppress(AttributeError, TypeError):
                BaseException.add_note(error, note)


def _was_collating(error: Exception) -> bool:
    """Return True if the error came after the samples had been read."""
    below_wrapper = error.__traceback__ and error.__traceback__.tb_next
    return below_wrapper is None or fetch_has_read_samples(below_wrapper.tb_frame)


def _being_read(error: Exception, dataset: object, indices: list[object]) -> list[object]:
    """Return the indices that lead, through wrappers such as `Subset`, to the `__getitem__` call in the traceback."""
    with contextlib.suppress(AttributeError, LookupError, TypeError):  # A wrapper is not as torch makes it.
        rows = [find_row(dataset, index) for index in indices]
        for frame, _ in traceback.walk_tb(error.__traceback__):
            code = frame.f_code
            if code.co_name != "__getitem__" or code.co_argcount < 2:
                continue
            owner, index_name = code.co_varnames[:2]
            reader = frame.f_locals.get(owner)
            if not any(row and row.dataset is reader for row in rows):
                continue
            if _assigns(code, index_name):
                return []
            position = copy_index(frame.f_locals.get(index_name))
            is_read = [row and row.dataset is reader and row.position == position for row in rows]
            return list(itertools.compress(indices, is_read))
    return []


def _assigns(code: CodeType, name: str) -> bool:
    """Return True if a function may change this variable, so that its frame no longer shows the argument."""
    stores = (instruction.argval for instruction in dis.get_instructions(code) if "STORE" in instruction.opname)
    return any(name in (target if isinstance(target, tuple) else (target,)) for target in stores)


def _describe(dataset: object, indices: list[object]) -> str | None:
    if not indices or None in indices:
        return None
    if len(indices) > 1:
        return f"{_NOTE}these indices together: {list_indices(indices)}. gpuguard.audit can tell which of them fails."
    file = files.find_file(dataset, indices[0], every_file=True)
    return f"{_NOTE}dataset[{printable(repr(indices[0]), 100)}]" + (f", {file.text}" if file else "")
