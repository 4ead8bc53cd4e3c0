"""The samples guard: notes which indices each DataLoader asks for, and traces a finding back to one of them."""

import functools
import itertools
import struct
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from ..._guard import Guard, GuardStatus
from ..._report import kinds as roles
from ..._report.out_of_range import Finding, Sample
from ..._settings import Settings
from ..._torch_compat import hidden_from_dynamo
from .. import child
from ..history import History

#: The values that may come straight from a dataset.
_ROLES = (roles.TARGET, roles.LABEL, roles.CTC_LABEL, roles.CLASS, roles.SOFT_TARGET, roles.ID, roles.INDEX)

_SECONDS_EACH = 9.0
_SECONDS_IN_ALL, _SHARE_OF_JOB = 30.0, 0.01  # the allowance, and the rate at which it comes back
_ENDED = 4  # how many finished iterators are remembered


class _Blamed(NamedTuple):
    """The batch behind the last finding."""

    history: History
    stamp: int
    newest: int  # the stamp of the newest batch at that time


class SamplesGuard(Guard):
    name = "samples"

    def __init__(self) -> None:
        self._open: dict[int, History] = {}  # by the id of the iterator
        self._ended: deque[History] = deque(maxlen=_ENDED)
        self._patches: dict[tuple[type, str], Any] = {}
        self._stamps = itertools.count()
        self._blamed: _Blamed | None = None
        self._allowance, self._allowed_at = _SECONDS_IN_ALL, time.monotonic()

    def start(self, settings: Settings) -> None:
        if child.AVAILABLE:
            self._patch(_BaseDataLoaderIter, "_next_index", self._noting_indices)
            self._patch(DataLoader, "_get_iterator", self._noting_loader)

    def stop(self) -> None:
        for (owner, name), wrapper in list(self._patches.items()):
            if vars(owner)[name] is wrapper:  # or else another library has wrapped ours, which stays
                setattr(owner, name, self._patches.pop((owner, name)).__wrapped__)
        self.after_fork()

    def after_fork(self) -> None:
        for history in self._open.copy().values():
            getattr(history.iterator(), "__dict__", {}).pop("_gpuguard_notes", None)
        self._open.clear()
        self._ended.clear()
        self._blamed = None

    def status(self) -> GuardStatus:
        if not child.AVAILABLE:
            return GuardStatus("off", "needs Linux; gpuguard.audit() finds bad samples anywhere")
        return GuardStatus("active", "traces a bad value to its sample in a DataLoader's dataset")

    def _patch(self, owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._patches:
            original = getattr(owner, name)
            self._patches[owner, name] = functools.wraps(original)(hidden_from_dynamo(wrap(original)))
            setattr(owner, name, self._patches[owner, name])

    def _noting_indices(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        stamps = self._stamps

        def _next_index(iterator: Any) -> Any:
            indices = original(iterator)
            try:  # a look-up by the iterator's id would double the cost
                add, pack = iterator._gpuguard_notes
                add(pack(next(stamps), *indices) if pack and type(indices) is list else (next(stamps), indices))
            except (struct.error, TypeError):  # it is unlike the first
                add((next(stamps), indices))
            except AttributeError:
                with self.harmless():
                    iterator._gpuguard_notes = self._history(iterator).begin(next(stamps), indices)
            return indices

        return _next_index

    def _noting_loader(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def _get_iterator(loader: Any) -> Any:
            iterator = original(loader)
            with self.harmless():
                self._history(iterator).loader = weakref.ref(loader)
            return iterator

        return _get_iterator

    def _history(self, iterator: object) -> History:
        @hidden_from_dynamo
        def on_end(_: object) -> None:
            if (history := self._open.pop(key, None)) and history.entries and not is_finalizing():
                with self.harmless():
                    history.end()
                self._ended.append(history)

        is_finalizing = sys.is_finalizing  # by then the modules may be empty
        if (key := id(iterator)) not in self._open:
            self._open[key] = History(iterator, on_end)
        return self._open[key]

    def trace(self, finding: Finding, values: torch.Tensor | None) -> Sample | None:
        """`values` is the checked tensor, on the CPU, if it is still at hand."""
        if finding.role not in _ROLES:
            return None
        with self.harmless():
            histories = [each for each in (*self._open.copy().values(), *self._ended.copy()) if each.entries]
            histories.sort(key=History.latest_stamp, reverse=True)
            return self._search(finding, values, histories) or _batch_number(histories)
        return None

    def _search(self, finding: Finding, values: torch.Tensor | None, histories: list[History]) -> Sample | None:
        from ..search import search

        newest = max((batch.stamp for each in histories for batch in each.batches()), default=-1)
        # Until the loader moves on, a second loss may be looking at the same batch.
        if self._blamed and newest > self._blamed.newest:
            self._blamed.history.spent = self._blamed.stamp
        # The loaders take turns, so that a long validation does not use up the time.
        turns = itertools.zip_longest(*(each.batches() for each in histories))
        batches = [batch for turn in turns for batch in turn if batch]

        started = time.monotonic()
        self._allowance = min(_SECONDS_IN_ALL, self._allowance + (started - self._allowed_at) * _SHARE_OF_JOB)
        self._allowed_at, seconds = started, min(_SECONDS_EACH, self._allowance)
        if not batches or seconds < 1:
            return None
        try:
            found = child.run(lambda: search(finding, values, batches, seconds), seconds)
        finally:
            self._allowance -= time.monotonic() - started
        if not found:
            return None
        sample, stamp = found
        for history in histories:
            if stamp is not None and stamp in history.noted():
                self._blamed = _Blamed(history, stamp, newest)
        return sample


def _batch_number(histories: list[History]) -> Sample | None:
    """An iterable dataset cannot be read again."""
    latest = next((each for each in histories if each.iterator() is not None), None)
    if latest and latest.iterable and (given := getattr(latest.iterator(), "_num_yielded", 0)):
        return Sample(f"batch {given - 1} of an iterable dataset (from 0), or an earlier one if the loop reads ahead")
    return None
