"""The samples guard, which records what each DataLoader delivers so that a finding can name its sample.

It only observes. The loader yields the same objects as without it, and no dataset is ever read a second time.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._diagnose.samples import matching
from .._diagnose.samples.attribution import Attribution
from .._diagnose.samples.batch import Batch
from .._diagnose.samples.matching import BadValue
from .._findings.sample import Sample
from .._guard import Guard, GuardStatus
from .._imports import when_imported
from .._patch import Patches
from .._settings import Settings
from .._torch.private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .._torch.private.loader import (
    COLLATE_FN,
    GET_ITERATOR,
    LOADER_ITERATORS,
    NEXT_DATA,
    NEXT_INDEX,
    UnknownLoader,
    loader_classes,
)
from .._torch.private.state import is_jit_tracing
from .._torch.unobserved import unobserved
from . import noting_collate, read_errors
from .delivery import Delivery
from .iterator_state import IteratorState
from .record import Record

Method = Callable[[Any], Any]


class Recorder(Guard):
    name = "samples"

    def __init__(self) -> None:
        self._patches = Patches()
        self._record = Record()
        self._attribution = Attribution()
        self._states: dict[int, IteratorState] = {}  # by the id of the iterator
        self._awaited: set[str] = set()  # the modules whose import has not ended
        self._is_on = False
        self._containment = self.contain_internal_errors()
        #: Why this version of torch cannot be recorded.
        self._unsupported: str | None = None

    # Reading the record. None of this makes a CUDA call, so it works after the context has died.

    @property
    def newest_number(self) -> int:
        """Return the number of the latest batch that any loader has delivered, or 0."""
        return self._record.newest_number

    def deliveries(self) -> list[Delivery]:
        """Return the recorded batches of all loaders, newest first."""
        return self._record.deliveries()

    def batches(self) -> list[Batch]:
        """Return the recorded batches, newest first. Use them inside `unobserved()`."""
        return self._record.batches()

    def find_sample(self, bad: BadValue) -> Sample | None:
        """Return the sample that a bad value came from, if the record tells."""
        with self.contain_internal_errors(), unobserved():
            return self._attribution.find_sample(bad, self.batches())
        return None

    def find_batch(self, tensors: Sequence[Tensor]) -> Batch | None:
        """Return the one batch that has the given CPU tensors as fields. Those that no batch has are passed over."""
        with self.contain_internal_errors(), unobserved():
            return matching.find_batch(tensors, self.batches())
        return None

    # Turning it on and off.

    def start(self, settings: Settings) -> None:
        if self._is_on or self._unsupported:
            return
        try:
            base, _ = loader_classes()
        except UnknownLoader as reason:
            self._turn_off(reason)
            return
        self._is_on = True
        self._patches.replace(base, NEXT_INDEX, self._wrap_next_index)
        self._patches.replace(DataLoader, GET_ITERATOR, self._wrap_get_iterator)
        # A wrapper around the iterator's `__init__` would become the line that torch's warnings there point to.
        self._patches.add(base, COLLATE_FN, property(self._get_collate, _set_collate, _delete_collate))
        read_errors.install(self)
        for module_name in LOADER_ITERATORS:
            if module_name not in self._awaited:
                self._awaited.add(module_name)
                when_imported(module_name, self._patch_iterators)

    def _patch_iterators(self, module: ModuleType) -> None:
        self._awaited.discard(module.__name__)
        with self.contain_internal_errors():
            for class_name in LOADER_ITERATORS[module.__name__]:
                iterator_class = getattr(module, class_name, None)
                if self._is_on and hasattr(iterator_class, NEXT_DATA):
                    self._patches.replace(iterator_class, NEXT_DATA, self._wrap_next_data)

    def stop(self) -> None:
        self._is_on = False
        self._patches.restore()
        read_errors.remove()
        self._record.release_large_fields()
        self._forget()

    def after_fork(self) -> None:
        self._record.never_free()
        self._forget()

    def _forget(self) -> None:
        self._record = Record()
        self._attribution = Attribution()
        self._states.clear()
        noting_collate.mailboxes.clear()

    def _turn_off(self, reason: UnknownLoader) -> None:
        self._unsupported = f"the DataLoader of torch {torch.__version__} is not understood ({reason})"
        self.stop()

    def status(self) -> GuardStatus:
        if self._unsupported:
            return GuardStatus("off", self._unsupported)
        return GuardStatus("active", "records what DataLoaders deliver, to name the sample behind a finding")

    # The patches. Each calls the user's code from a frame that Dynamo skips, and does its own work out of its sight.

    def _wrap_next_index(self, original: Method) -> Method:
        @functools.wraps(original)
        @skipped_by_dynamo
        def next_index(iterator: object) -> object:
            __tracebackhide__ = True
            indices = original(iterator)
            self._observe(iterator, IteratorState.note_request, indices)
            return indices

        return next_index

    def _wrap_next_data(self, original: Method) -> Method:
        @functools.wraps(original)
        @skipped_by_dynamo
        def next_data(iterator: object) -> object:
            __tracebackhide__ = True
            try:
                batch = original(iterator)
            except BaseException:
                self._observe(iterator, IteratorState.note_failure, None)
                raise
            self._observe(iterator, IteratorState.note_delivery, batch)
            return batch

        return next_data

    def _wrap_get_iterator(self, original: Method) -> Method:
        @functools.wraps(original)
        @skipped_by_dynamo
        def get_iterator(loader: object) -> object:
            __tracebackhide__ = True
            iterator = original(loader)
            self._observe(iterator, IteratorState.note_loader, loader)
            return iterator

        return get_iterator

    @hidden_from_dynamo
    def _get_collate(self, iterator: object) -> object:
        try:
            collate = vars(iterator)[COLLATE_FN]
        except KeyError:
            raise AttributeError(COLLATE_FN) from None
        # Another library's subclass of the iterator may do anything with its collate function.
        if type(iterator).__module__ not in LOADER_ITERATORS:
            return collate
        wrapped = self._observe(iterator, IteratorState.wrap_collate, collate)
        return collate if wrapped is None else wrapped

    @hidden_from_dynamo
    def _observe(
        self, iterator: object, action: Callable[[IteratorState, object, Any], object], value: object
    ) -> object:
        """Do something with an iterator's state, in a way that cannot hurt the program."""
        # While torch.jit.trace runs, even reading a tensor's shape is traced.
        if not self._is_on or is_jit_tracing():
            return None
        with self._containment:
            try:
                state = self._states.get(id(iterator)) or self._follow(iterator)
                return state and action(state, iterator, value)
            except UnknownLoader as reason:
                if type(iterator).__module__ == DataLoader.__module__:
                    self._turn_off(reason)
        return None

    def _follow(self, iterator: object) -> IteratorState | None:
        if not any(cls.__name__ in LOADER_ITERATORS.get(cls.__module__, ()) for cls in type(iterator).__mro__):
            return None
        state = self._states[id(iterator)] = IteratorState(iterator, self._record, self)
        noting_collate.mailboxes[id(iterator)] = state.notes
        weakref.finalize(iterator, self._on_iterator_freed, id(iterator)).atexit = False
        return state

    @hidden_from_dynamo
    def _on_iterator_freed(self, address: int) -> None:
        self._states.pop(address, None)
        noting_collate.mailboxes.pop(address, None)


@hidden_from_dynamo
def _set_collate(iterator: object, collate: object) -> None:
    vars(iterator)[COLLATE_FN] = collate


def _delete_collate(iterator: object) -> None:
    if vars(iterator).pop(COLLATE_FN, None) is None:
        raise AttributeError(COLLATE_FN)
