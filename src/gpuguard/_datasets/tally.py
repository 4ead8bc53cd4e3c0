"""The one count of a dataset's bad samples, across workers and epochs. It does not grow with the good samples."""

import multiprocessing.context
import operator
import os
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .channel import channel
from .limits import Fault

_SHOWN_SAMPLES = 5
#: A stream may be endless, so it forgets which samples it met long ago. They still count.
_REMEMBERED_OF_A_STREAM = 20_000
_REMEMBERED_BATCHES = 4096


class Unnamed(NamedTuple):
    """Stands for a stream's sample that has no id.

    Its position is no use, since a shuffle changes that. So it is known as the n-th of its pass that looks like this.
    """

    source: str | None
    label: int | None


class Tally:
    """The methods that change it are called through `channel.call`."""

    def __init__(self) -> None:
        self.name = os.urandom(16)
        #: The fault of each sample that was ever bad, by its index or id. It is None once the sample was read well.
        self.faults: dict[Hashable, Fault | None] = {}
        #: How many distinct samples have each fault.
        self.counts: Counter[Fault] = Counter()
        self.good_reads = 0
        self.bad_reads = 0
        #: The lines that describe the latest bad samples.
        self.latest: deque[str] = deque(maxlen=_SHOWN_SAMPLES)
        # Counting all of a mask's labels would cost too much. Its lowest and highest still show if 0 ever occurs.
        self.extremes: Counter[int] = Counter()
        #: For each refilled batch, by the hash of its indices: the index that was delivered in each refilled slot.
        self.refills: dict[int, Mapping[int, int]] = {}
        self._workers_in_pass: set[int] = set()
        self._unnamed_in_pass: Counter[Unnamed] = Counter()
        channel.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets this tally, out of all that the channel brings. Any other copy starts as a new one."""
        is_for_child = multiprocessing.context.get_spawning_popen() is not None
        return (operator.getitem, (channel, self.name)) if is_for_child else (Tally, ())

    def add_good(self, reads: int, extremes: Mapping[int, int]) -> None:
        self.good_reads += reads
        self.extremes.update(extremes)

    def add_bad(self, identity: Hashable, fault: Fault, text: str, labels: Iterable[int]) -> Hashable:
        """Count a bad read. Return the sample's identity if no process has met it before, and else None."""
        self.bad_reads += 1
        self.extremes.update(labels)
        if isinstance(identity, Unnamed):
            if len(self._unnamed_in_pass) > _REMEMBERED_OF_A_STREAM:
                self._unnamed_in_pass.clear()
            self._unnamed_in_pass[identity] += 1
            identity = (*identity, self._unnamed_in_pass[identity])
        is_new = identity not in self.faults
        if self.faults.get(identity) is None:
            self.faults[identity] = fault
            self.counts[fault] += 1
            self.latest.append(text)
        if type(identity) is not int and len(self.faults) > _REMEMBERED_OF_A_STREAM:
            del self.faults[next(iter(self.faults))]
        return identity if is_new else None

    def forgive(self, identity: Hashable) -> None:
        """Stop counting a sample whose fault has passed, as that of a network often does."""
        if fault := self.faults.get(identity):
            self.counts[fault] -= 1
            self.faults[identity] = None

    def start_pass(self, worker: int) -> None:
        """Note that a worker begins to read a stream. If it has done so before, the next epoch has begun."""
        if worker in self._workers_in_pass:
            self._workers_in_pass.clear()
            self._unnamed_in_pass.clear()
        self._workers_in_pass.add(worker)

    def set_refill(self, batch: int, stand_ins: Mapping[int, int]) -> None:
        self.refills.pop(batch, None)
        if stand_ins:
            self.refills[batch] = stand_ins
        if len(self.refills) > _REMEMBERED_BATCHES:
            del self.refills[next(iter(self.refills))]

    def delivered(self, indices: Sequence[int]) -> list[int | None]:
        """Return the index of the sample that each slot of a batch really held, or None where that is forgotten."""
        channel.catch_up()
        stand_ins = self.refills.get(hash(tuple(indices)))
        if stand_ins is None:
            return [None if self.faults.get(index) else index for index in indices]
        return [stand_ins.get(slot, index) for slot, index in enumerate(indices)]
