"""The samples guard, which records what each DataLoader delivers so that a finding can name its sample.

It only observes. The loader yields the same objects as without it, and no dataset is ever read a second time.
"""

from collections.abc import Callable
from time import monotonic
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._guard import Guard, GuardStatus
from .._imports import when_imported
from .._patch import Patches
from .._settings import Settings
from .._torch.private import loader
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.state import is_jit_tracing
from . import failures
from .delivery import Delivery, Record
from .failures import OnFailure
from .iterator_state import IteratorState, mailboxes
from .layouts import reference_that_removes

Method = Callable[..., Any]


class Recorder(Guard):
    def __init__(self, on_failure: OnFailure) -> None:
        self._on_failure = on_failure
        self._patches = Patches()
        self._record = Record()
        self._followed: dict[int, IteratorState] = {}  # by the id of each live iterator
        self._awaited: set[str] = set()  # the modules whose import has not ended
        self._is_on = False
        #: Why this version of torch cannot be recorded.
        self._unsupported: str | None = None

    # Reading the record. None of this makes a CUDA call, so it works after the context has died.

    def deliveries(self) -> list[Delivery]:
        """Return the recorded batches of all loaders, newest first."""
        return self._record.deliveries()

    def _length_of(self, dataset: object) -> int | None:
        sources = [state.source for state in list(self._followed.values())]
        return next((source.length for source in reversed(sources) if source.dataset_id == id(dataset)), None)

    # Turning it on and off.

    def start(self, settings: Settings) -> None:
        if self._is_on or self._unsupported:
            return
        try:
            base, _, signals = loader.patch_targets()
        except loader.UnknownLoader as reason:
            self._turn_off(reason)
            return
        self._is_on = True
        self._patches.wrap(base, loader.NEXT_INDEX, self._next_index)
        self._patches.wrap(DataLoader, loader.GET_ITERATOR, self._get_iterator)
        # A wrapper around the iterator's `__init__` would become the line that torch's warnings there point to.
        self._patches.add(base, loader.COLLATE_FN, property(self._get_collate, _set_collate, _delete_collate))
        self._patches.wrap(signals, loader.WORKER_CHECK, self._check_workers)
        failures.watch_reads(self, self._on_failure, self._length_of)
        for module_name in loader.LOADER_ITERATORS:
            if module_name not in self._awaited:
                self._awaited.add(module_name)
                when_imported(module_name, self._patch_iterators)

    def _patch_iterators(self, module: ModuleType) -> None:
        self._awaited.discard(module.__name__)
        with self.contain_internal_errors():
            for class_name in loader.LOADER_ITERATORS[module.__name__]:
                iterator_class = getattr(module, class_name, None)
                if self._is_on and hasattr(iterator_class, loader.NEXT_DATA):
                    self._patches.wrap(iterator_class, loader.NEXT_DATA, self._next_data)

    def stop(self) -> None:
        self._is_on = False
        self._patches.restore()
        failures.stop_watching_reads()
        self.after_fork()

    def after_fork(self) -> None:
        """Forget all batches and iterators."""
        self._record = Record()
        self._followed.clear()
        mailboxes.clear()

    def _turn_off(self, reason: loader.UnknownLoader) -> None:
        self._unsupported = f"the DataLoader of torch {torch.__version__} is not understood ({reason})"
        self.stop()

    def status(self) -> GuardStatus:
        if self._unsupported:
            return GuardStatus("off", self._unsupported)
        return GuardStatus("active", "records what DataLoaders deliver, to name the sample behind a finding")

    # The patches. Each calls the user's code from a frame that Dynamo skips, and does its own work out of its sight.

    @skipped_by_dynamo
    def _next_index(self, next_index: Method, iterator: object, args: Any, kwargs: Any) -> object:
        __tracebackhide__ = True
        indices = next_index(*args, **kwargs)
        self._observe(IteratorState.note_request, iterator, indices)
        return indices

    @skipped_by_dynamo
    def _next_data(self, next_data: Method, iterator: object, args: Any, kwargs: Any) -> object:
        __tracebackhide__ = True
        started = monotonic()
        try:
            batch = next_data(*args, **kwargs)
        except BaseException as error:
            self._observe(IteratorState.note_error, iterator, (error, monotonic() - started))
            raise
        self._observe(IteratorState.note_delivery, iterator, batch)
        return batch

    @skipped_by_dynamo
    def _get_iterator(self, get_iterator: Method, data_loader: object, args: Any, kwargs: Any) -> object:
        __tracebackhide__ = True
        iterator = get_iterator(*args, **kwargs)
        self._observe(IteratorState.note_loader, iterator, data_loader)
        return iterator

    @skipped_by_dynamo
    def _check_workers(self, check: Method, _: object, args: Any, kwargs: Any) -> object:
        """torch's handler of SIGCHLD calls this, so a worker's death may be raised anywhere in the user's step."""
        __tracebackhide__ = True
        try:
            return check(*args, **kwargs)
        except RuntimeError as error:
            for state in list(self._followed.values()):
                self._observe(IteratorState.note_death, state.iterator(), error)
            raise

    @hidden_from_dynamo
    def _get_collate(self, iterator: object) -> object:
        try:
            collate = vars(iterator)[loader.COLLATE_FN]
        except KeyError:
            raise AttributeError(loader.COLLATE_FN) from None
        # Another library's subclass of the iterator may do anything with its collate function.
        if type(iterator).__module__ not in loader.LOADER_ITERATORS:
            return collate
        wrapped = self._observe(IteratorState.wrap_collate, iterator, collate)
        return collate if wrapped is None else wrapped

    @hidden_from_dynamo
    def _observe(self, action: Callable[[IteratorState, Any], object], iterator: object, value: object) -> object:
        """Do something with an iterator's state, in a way that cannot hurt the program."""
        # While torch.jit.trace runs, even reading a tensor's shape is traced.
        if not self._is_on or is_jit_tracing():
            return None
        try:
            state = self._followed.get(id(iterator)) or self._follow(iterator)
            return state and action(state, value)
        except loader.UnknownLoader as reason:
            if type(iterator).__module__ == DataLoader.__module__:
                self._turn_off(reason)
        except Exception as error:
            self.report_bug(error)
        return None

    def _follow(self, iterator: object) -> IteratorState | None:
        if not any(cls.__name__ in loader.LOADER_ITERATORS.get(cls.__module__, ()) for cls in type(iterator).__mro__):
            return None
        reference = reference_that_removes(iterator, self._followed)
        return self._followed.setdefault(id(iterator), IteratorState(reference, self._record, self, self._on_failure))


@hidden_from_dynamo
def _set_collate(iterator: object, collate: object) -> None:
    vars(iterator)[loader.COLLATE_FN] = collate


def _delete_collate(iterator: object) -> None:
    if vars(iterator).pop(loader.COLLATE_FN, None) is None:
        raise AttributeError(loader.COLLATE_FN)
