"""The one count of a dataset's bad samples, across workers and epochs. It does not grow with the good samples.

All processes share the `Tally`. Each adds its reads through its own `Account`, which reports and stops the job.
"""

import itertools
import multiprocessing.context
import operator
import os
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._diagnose.files.files import class_names, describe_dataset
from .._diagnose.labels.conclusion import Survey, conclude
from .bad_sample import BadSample
from .channel import channel
from .judge import Judgement
from .limits import ALWAYS_ALLOWED, LONGEST_RUN, Fault, SkipRules, advise, report_skip, stop_error

_SHOWN_SAMPLES = 5
#: A stream may be endless, so it forgets which samples it met long ago. They still count.
_REMEMBERED_OF_A_STREAM = 20_000
_REMEMBERED_BATCHES = 4096
_MOST_UNCOUNTED_READS = 256
_DENSE = 0.1  # A cluster of bad files, spread among good ones, is taken to stay below this share of the reads.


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


class Account:
    def __init__(self, dataset: Any, rules: SkipRules, tally: Tally, *, is_stream: bool) -> None:
        self.pid = os.getpid()
        self.dataset = dataset
        self.rules = rules
        self.tally = tally
        self._is_stream = is_stream
        self._good_reads = 0
        self._uncounted: list[tuple[int, ...]] = []  # The `extremes` of each good read that the tally lacks.
        self._run: set[Hashable] = set()  # The bad samples that were asked for since the last good one.
        self._runs = 0
        self._unreported: list[tuple[Hashable, str, BadSample]] = []

    def add_good(self, judgement: Judgement, *, is_replacement: bool = False) -> None:
        self._good_reads += 1
        self._uncounted.append(judgement.extremes)
        if self._run and not is_replacement:
            self._run.clear()
        # Reads are passed on in lots, which start small so that a short-lived worker's are not missed.
        if len(self._uncounted) > _MOST_UNCOUNTED_READS or 8 * len(self._uncounted) > self._good_reads:
            self._count_good_reads()

    def _count_good_reads(self) -> None:
        reads, self._uncounted = self._uncounted, []
        channel.call(self.tally.add_good, len(reads), dict(Counter(itertools.chain(*reads))))

    def add_bad(self, identity: Hashable, bad: BadSample, name: str, latest: Judgement, is_replacement: bool) -> None:
        """Count a bad sample, which the messages call `name`."""
        text = bad.describe(name)
        labels = {*latest.extremes, bad.value} - {None}
        identity = channel.call(self.tally.add_bad, identity, self.rules.kind_of(bad), text, labels)
        if identity is not None:
            self._unreported.append((identity, text, bad))
        if not is_replacement:
            self._runs += not self._run
            self._run.add(bad.sample)

    def stop_if_too_many(self, latest: Judgement, length: int, *, is_ordered: bool = True) -> None:
        """`length` is that of the dataset or the Subset that is being read, or 0 if nothing is still to come."""
        if not self._runs:
            return
        self._count_good_reads()
        counts = self.tally.counts.copy()
        reads = self.tally.good_reads + self.tally.bad_reads
        # A stream's good samples come round as often as its bad ones do.
        distinct_reads = max(1, min(reads, self._size or reads * counts.total() // self.tally.bad_reads))
        share = self._evidence(counts.total(), distinct_reads, length, is_ordered), distinct_reads
        if headline := self.rules.reason_to_stop(counts, run=len(self._run), size=self._size, share=share):
            raise self.error(headline, latest)

    def _evidence(self, bad: int, reads: int, length: int, is_ordered: bool) -> int:
        """Return how many of the bad samples say something about those that are still to come.

        Damaged files often lie close together, so in an ordered reading the first hundred may be all that there are.
        If they keep coming round, a sampler has chosen a small part of the dataset, and nothing is still to come.
        """
        if bad > self.rules.limit * length:
            return bad
        may_be_block = is_ordered and self.tally.bad_reads <= 2 * bad
        if may_be_block and self._runs <= ALWAYS_ALLOWED:  # There are only a few blocks.
            return 0
        are_everywhere = self._runs > _DENSE * self._good_reads
        # A sampler that shuffles within chunks or buckets meets a cluster too, though not in order.
        are_sparse = not self._is_stream and bad <= _DENSE * reads
        return bad - LONGEST_RUN if are_sparse or (may_be_block and not are_everywhere) else bad

    def report(self) -> None:
        """Deliver the new bad samples. Call it once they are skipped, so that a wrong `key` gives its error alone."""
        while self._unreported:
            identity, text, bad = self._unreported.pop(0)
            dataset = describe_dataset(self.dataset, self._size)
            report_skip((self.tally.name, identity), text, bad, dataset, self.rules, has_index=not self._is_stream)

    def error(self, headline: str, latest: Judgement) -> Exception:
        if latest.lacks_label and not self.tally.good_reads:
            return ValueError(str(latest.error))
        counts, samples = self.tally.counts.copy(), list(self.tally.latest)
        if counts.total() > len(samples):
            samples.append(f"and {counts.total() - len(samples):,} earlier ones")
        survey = Survey(
            self.tally.extremes.copy(),
            self.rules.judge.num_classes,
            self.rules.judge.ignore_index,
            samples=self.tally.good_reads + self.tally.bad_reads - counts[Fault.UNREADABLE],
            bad_samples=counts[Fault.OUT_OF_RANGE] + counts[Fault.JUST_PAST_THE_END],
            classes=class_names(self.dataset) or (),
        )
        on_labels = f"{conclude(survey)} This rests on the samples read so far, and gpuguard.audit reads them all."
        dataset = describe_dataset(self.dataset, self._size)
        return stop_error(headline, samples, advise(counts, on_labels), dataset=dataset, key=self.tally.name)

    @property
    def _size(self) -> int | None:
        return None if self._is_stream else len(self.dataset)
