"""The budget of `tolerate`: which findings are tolerated, and what each of them costs."""

import dataclasses

from ..._findings import kinds, outcomes
from ..._findings.format import format_message
from ..._findings.journal import journal
from ..._findings.out_of_range import OutOfRangeFinding
from ..._findings.sample import Sample
from ..reporter import Reporter

#: What one `install()` or one scope has paid for: an item for each known sample, and one for each other call.
Charges = set[object]


def _known_samples(finding: OutOfRangeFinding) -> dict[object, Sample]:
    """Return the samples that hold a finding's bad values, by a key that lasts over epochs, or {} if any is unknown."""
    first = finding.sample
    if first is None:
        return {}
    is_only_bad_value = finding.stats is not None and finding.stats.bad_count == 1
    samples = (first,) if is_only_bad_value and first.identity else first.all_bad
    if not all(sample.identity for sample in samples):
        return {}
    return {sample.identity: sample for sample in samples}


class ToleranceBudget:
    """A known sample costs 1, however often it comes back. So does each call whose samples are not all known.

    Samples are counted, and not the calls that bring new ones, so that the count does not depend on the shuffling, and
    a wrong class count uses it up even in a dataset of a few batches.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        #: The `tolerate` setting that is in force.
        self.limit = 0
        self.charged: Charges = set()

    @property
    def used(self) -> int:
        return len(self.charged)

    def why_not(self, finding: OutOfRangeFinding, any_target_left: bool) -> str | None:
        """Return why a finding cannot be tolerated, or None if it can."""
        if finding.kind is kinds.ID:
            return outcomes.BECAUSE_IT_IS_AN_ID
        if finding.kind is not kinds.TARGET or finding.ignored is None:
            return outcomes.BECAUSE_NO_IGNORE_INDEX
        samples = _known_samples(finding)
        cost = len(samples.keys() - self.charged) if samples else 1
        if self.used + cost > self.limit:
            return outcomes.BECAUSE_LIMIT_REACHED.format(self.limit)
        return None if any_target_left else outcomes.BECAUSE_NO_TARGET_LEFT

    def why_not_here(self, finding: OutOfRangeFinding) -> str:
        """Return why a finding was not tolerated, for a call that got no sanitized copy."""
        no_copy = outcomes.BECAUSE_NO_GRAD if finding.gradients_are_off else outcomes.BECAUSE_NOT_EAGER
        return self.why_not(finding, any_target_left=finding.good is not None) or no_copy

    def complete_outcome(self, finding: OutOfRangeFinding, outcome: str) -> str:
        """Return the closing sentences of an asynchronous finding, with what a user of `tolerate` needs to know."""
        if not self.limit:
            return outcome
        why_not = self.why_not(finding, any_target_left=True)
        if outcome == outcomes.REPLACED_BUT_FATAL:
            return outcome if why_not else f"{outcome}\n{outcomes.SKIP_BAD_INSTEAD}"
        return f"{outcome}\n{outcomes.NOT_TOLERATED.format(why_not or outcomes.BECAUSE_NOT_EAGER)}"

    def spend(self, finding: OutOfRangeFinding) -> None:
        """Charge for a finding, and deliver it once for each of its samples that is new."""
        samples = _known_samples(finding)
        if not samples:
            self.charged.add(object())
            self._reporter.deliver(finding, "tolerated", self._whole_message(finding))
        for identity, sample in samples.items():
            if identity in self.charged:
                continue
            self.charged.add(identity)
            key = ("tolerated", identity)
            if finding.sample and finding.sample.identity == identity:
                self._reporter.deliver(finding, "tolerated", self._whole_message(finding), key)
            else:
                self._deliver_other_sample(finding._replace(sample=sample), key)

    def _count(self) -> str:
        return f"tolerated bad targets ({self.used} of {self.limit}): "

    def _whole_message(self, finding: OutOfRangeFinding) -> str:
        return self._count() + self._reporter.message(finding, outcomes.TOLERATED)

    def _deliver_other_sample(self, finding: OutOfRangeFinding, key: object) -> None:
        """Deliver a sample that is not known to hold the batch's first bad value. Its own may be another."""
        smallest, largest = finding.bad
        value = smallest if smallest == largest else None
        what = "a target that is out of range" if value is None else f"target {value}"
        rows = {"sample": finding.sample_row(), "where": finding.call.location(), "rank": finding.call.rank}
        message = format_message(f"{self._count()}{finding.call.op} got {what}", rows, outcomes.TOLERATED)
        journal.add(dataclasses.replace(finding.for_programs("tolerated", message), value=value, hint=None), key=key)
