"""One process's side of the count: it adds each read to the tally, reports new bad samples and stops the job."""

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
        self._dataset = dataset
        self._rules = rules
        self._tally = tally
        self._is_stream = is_stream
        self._good_reads = 0
        self._counted_reads = 0
        self._next_count = 0
        self._uncounted_extremes: list[int] = []
        self._run: set[Hashable] = set()  # The bad samples that were asked for since the last good one.
        self._runs = 0
        self._unreported: list[tuple[Hashable, str, BadSample]] = []

    def add_good(self, judgement: Judgement, *, is_replacement: bool = False) -> None:
        self._good_reads += 1
        self._uncounted_extremes += judgement.extremes
        if self._run and not is_replacement:
            self._run.clear()
        if self._good_reads > self._next_count:
            self._count_good_reads()

    def _count_good_reads(self) -> None:
        extremes, self._uncounted_extremes = self._uncounted_extremes, []
        reads, self._counted_reads = self._good_reads - self._counted_reads, self._good_reads
        # Reads are passed on in lots, which start small so that a short-lived worker's are not missed.
        self._next_count = self._good_reads + min(self._good_reads // 8, _MOST_UNCOUNTED_READS)
        channel.call(self._tally.add_good, reads, dict(Counter(extremes)))

    def add_bad(
        self,
        identity: Hashable,
        bad: BadSample,
        name: str,
        judgement: Judgement,
        *,
        is_replacement: bool = False,
        ordered_length: int = 0,
    ) -> None:
        """Count a bad sample, which the messages call `name`, and raise if there are too many.

        `ordered_length` is the length of the dataset or the Subset that is being read, or 0 if that is shuffled.
        """
        text = bad.describe(name)
        self._uncounted_extremes += judgement.extremes
        if bad.value is not None and bad.value not in judgement.extremes:
            self._uncounted_extremes.append(bad.value)
        self._count_good_reads()
        identity = channel.call(self._tally.add_bad, identity, self._rules.kind_of(bad), text)
        if identity is not None:
            self._unreported.append((identity, text, bad))
        if not is_replacement:
            self._runs += not self._run
            self._run.add(bad.sample)
        self._stop_if_too_many(judgement, ordered_length)

    def end_pass(self) -> None:
        """Raise if a stream had too many bad samples. No good ones can now follow and outweigh a block of them."""
        if self._runs:
            self._count_good_reads()
            self._stop_if_too_many(Judgement(), ordered_length=0)

    def _stop_if_too_many(self, latest: Judgement, ordered_length: int) -> None:
        counts = self._tally.counts.copy()
        share = self._evidence(counts.total(), ordered_length), self._distinct_reads
        if headline := self._rules.reason_to_stop(counts, run=len(self._run), size=self._size, share=share):
            raise self.error(headline, latest)

    def _evidence(self, bad: int, ordered_length: int) -> int:
        """Return how many of the bad samples say something about those that are still to come.

        Damaged files often lie close together, so in an ordered reading the first hundred may be all that there are.
        If they keep coming round, a sampler has chosen a small part of the dataset, and nothing is still to come.
        """
        are_everywhere = self._runs > max(ALWAYS_ALLOWED, self._good_reads / _READS_PER_RUN)
        if are_everywhere or bad > self._rules.limit * ordered_length or self._tally.bad_reads > 2 * bad:
            return bad
        return bad - LONGEST_RUN

    def report(self) -> None:
        """Deliver the new bad samples. Call it once they are skipped, so that a wrong `key` gives its error alone."""
        while self._unreported:
            identity, text, bad = self._unreported.pop(0)
            dataset = describe_dataset(self._dataset, self._size)
            report_skip((self._tally.name, identity), text, bad, dataset, self._rules, has_index=not self._is_stream)

    def error(self, headline: str, latest: Judgement) -> Exception:
        if latest.lacks_label and not self._tally.good_reads:
            return ValueError(str(latest.error))
        samples = list(self._tally.latest)
        if (earlier := self._tally.counts.total() - len(samples)) > 0:
            samples.append(f"and {earlier:,} earlier ones")
        dataset = describe_dataset(self._dataset, self._size)
        return stop_error(headline, samples, self._conclude(), dataset=dataset, key=self._tally.name)

    @property
    def _size(self) -> int | None:
        return None if self._is_stream else len(self._dataset)

    @property
    def _distinct_reads(self) -> int:
        """About how many different samples have been read."""
        tally = self._tally
        reads = tally.good_reads + tally.bad_reads
        # A stream's good samples come round as often as its bad ones do.
        return max(1, min(reads, self._size or reads * tally.counts.total() // tally.bad_reads))

    def _conclude(self) -> str:
        counts = self._tally.counts.copy()
        survey = Survey(
            self._tally.extremes.copy(),
            self._rules.judge.num_classes,
            self._rules.judge.ignore_index,
            samples=self._tally.good_reads + self._tally.bad_reads - counts[Fault.UNREADABLE],
            bad_samples=counts[Fault.OUT_OF_RANGE] + counts[Fault.JUST_PAST_THE_END],
            classes=class_names(self._dataset) or (),
        )
        on_labels = f"{conclude(survey)} This rests on the samples read so far, and gpuguard.audit reads them all."
        return advise(counts, on_labels)
