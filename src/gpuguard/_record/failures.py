"""Says which samples a loader failed to deliver, and learns which one a dataset was reading when it raised."""

import enum
import inspect
import operator
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple

from torch.utils.data import Subset, get_worker_info

from .._guard import Guard
from .._patch import Patches
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.loader import patch_targets, was_reading_samples
from .sampler_indices import copy_indices

#: After so many seconds without a batch, Ctrl-C is told which samples the loop was waiting for.
LONG_WAIT = 1.0


class Cause(enum.Enum):
    #: The dataset raised in this process.
    READ = enum.auto()
    #: A worker raised, in the dataset or after it, and the loader has raised a copy of that error.
    READ_IN_WORKER = enum.auto()
    DEATH = enum.auto()
    TIMEOUT = enum.auto()
    INTERRUPT = enum.auto()


class Failure(NamedTuple):
    error: BaseException
    cause: Cause
    dataset: object
    length: int | None
    #: The samples that had been asked for. An index is None in a stream, and where it could not be copied.
    indices: list[Any]


#: It is pickled for a spawned worker, so it must be a module's function.
OnFailure = Callable[[Failure], None]


class _Listener(NamedTuple):
    guard: Guard
    on_failure: OnFailure
    length_of: Callable[[object], int | None]


_IS_WATCHED = "_gpuguard_is_watched"

_patches = Patches()
_listener: _Listener | None = None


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


def watch_reads(guard: Guard, on_failure: OnFailure, length_of: Callable[[object], int | None]) -> None:
    global _listener
    _listener = _Listener(guard, on_failure, length_of)
    _, fetcher_class, _ = patch_targets()
    _patches.wrap(fetcher_class, "fetch", _fetch)


def stop_watching_reads() -> None:
    global _listener
    _listener = None
    _patches.restore()


@skipped_by_dynamo
def _fetch(fetch: Callable[..., Any], fetcher: Any, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    if len(args) != 1 or kwargs:
        return fetch(*args, **kwargs)
    indices = args[0]
    if type(indices) is list and (vars(fetcher).get(_IS_WATCHED) or _may_watch(fetcher)):
        indices = _WatchedIndices(indices)
    started = monotonic()
    try:
        return fetch(indices)
    except (Exception, KeyboardInterrupt) as error:
        _report(error, fetcher, indices, monotonic() - started)
        raise


@hidden_from_dynamo
def _may_watch(fetcher: Any) -> bool:
    """Return True if only torch's code sees the indices, and reads one sample for each. The fetcher remembers it."""
    state = vars(fetcher)
    if _IS_WATCHED not in state and _listener is not None:
        state[_IS_WATCHED] = False
        with _listener.guard.contain_internal_errors():
            dataset = fetcher.dataset.dataset if type(fetcher.dataset) is Subset else fetcher.dataset
            # A wrapper's `__getattr__` may hand out the `__getitems__` of the dataset inside it.
            methods = (inspect.getattr_static(dataset, name, None) for name in ("__getitems__", "__getattr__"))
            state[_IS_WATCHED] = fetcher.auto_collation and all(method is None for method in methods)
    return bool(state.get(_IS_WATCHED))


@hidden_from_dynamo
def _report(error: BaseException, fetcher: Any, indices: Any, seconds: float) -> None:
    listener = _listener
    is_interrupt = isinstance(error, KeyboardInterrupt)
    if listener is None or isinstance(error, StopIteration):
        return
    if is_interrupt and (seconds < LONG_WAIT or get_worker_info()):  # A worker ends in silence on Ctrl-C.
        return
    with listener.guard.contain_internal_errors():
        is_reading = was_reading_samples(error)
        if is_reading or is_interrupt:
            if is_reading and type(indices) is _WatchedIndices:
                indices = indices.current()
            copied = copy_indices(indices, is_batch=fetcher.auto_collation)
            suspects = copied if isinstance(copied, list) else [copied]
            cause = Cause.INTERRUPT if is_interrupt else Cause.READ
            listener.on_failure(Failure(error, cause, fetcher.dataset, listener.length_of(fetcher.dataset), suspects))
