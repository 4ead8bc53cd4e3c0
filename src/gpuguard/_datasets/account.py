"""One process's side of the count: it adds each read to the tally, reports new bad samples and stops the job."""

import itertools
import os
from collections import Counter
from collections.abc import Hashable
from typing import Any

from .._diagnose.files.files import class_names, describe_dataset
from .._diagnose.labels.conclusion import Survey, conclude
from .bad_sample import BadSample
from .channel import channel
from .judge import Judgement
from .limits import ALWAYS_ALLOWED, LONGEST_RUN, Fault, SkipRules, advise, report_skip, stop_error
from .tally import Tally

_MOST_UNCOUNTED_READS = 256
_READS_PER_RUN = 10  # If bad samples begin anew more often than this, they are no one cluster.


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

    def stop_if_too_many(self, latest: Judgement, ordered_length: int) -> None:
        """`ordered_length` is the length of the dataset or the Subset that is being read, or 0 if that is shuffled."""
        if not self._runs:
            return
        self._count_good_reads()
        counts = self.tally.counts.copy()
        reads = self.tally.good_reads + self.tally.bad_reads
        # A stream's good samples come round as often as its bad ones do.
        distinct_reads = max(1, min(reads, self._size or reads * counts.total() // self.tally.bad_reads))
        share = self._evidence(counts.total(), ordered_length), distinct_reads
        if headline := self.rules.reason_to_stop(counts, run=len(self._run), size=self._size, share=share):
            raise self.error(headline, latest)

    def _evidence(self, bad: int, ordered_length: int) -> int:
        """Return how many of the bad samples say something about those that are still to come.

        Damaged files often lie close together, so in an ordered reading the first hundred may be all that there are.
        If they keep coming round, a sampler has chosen a small part of the dataset, and nothing is still to come.
        """
        are_everywhere = self._runs > max(ALWAYS_ALLOWED, self._good_reads / _READS_PER_RUN)
        if are_everywhere or bad > self.rules.limit * ordered_length or self.tally.bad_reads > 2 * bad:
            return bad
        return bad - LONGEST_RUN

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
