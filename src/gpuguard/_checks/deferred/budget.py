"""The budget of `tolerate`: which findings are tolerated, and what each of them costs."""

import dataclasses

from ..._findings import kinds, outcomes
from ..._findings.format import format_message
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
        self.latest_tolerated: OutOfRangeFinding | None = None

    @property
    def used(self) -> int:
        return len(self.charged)

    def _why_not(self, finding: OutOfRangeFinding) -> str | None:
        """Return why a finding cannot be tolerated, or None if it can."""
        if finding.kind is kinds.ID:
            return outcomes.BECAUSE_IT_IS_AN_ID
        if finding.kind is not kinds.TARGET or finding.ignored is None:
            return outcomes.BECAUSE_NO_IGNORE_INDEX
        samples = _known_samples(finding)
        cost = len(samples.keys() - self.charged) if samples else 1
        if self.used + cost > self.limit:
            return outcomes.BECAUSE_LIMIT_REACHED.format(self.limit)
        no_target_left = finding.good is None if finding.stats else finding.no_target_left
        return outcomes.BECAUSE_NO_TARGET_LEFT if no_target_left else None

    def complete(self, finding: OutOfRangeFinding, closing: str | None) -> str | None:
        """Return a message's closing sentences, with what a user of `tolerate` needs to know."""
        if not self.limit or closing in (outcomes.STILL_PENDING, outcomes.REPLACED_BUT_FATAL):
            return closing
        why_no_copy = outcomes.BECAUSE_NO_GRAD if finding.gradients_are_off else outcomes.BECAUSE_NOT_EAGER
        not_tolerated = outcomes.NOT_TOLERATED.format(self._why_not(finding) or why_no_copy)
        return f"{closing}\n{not_tolerated}" if closing else not_tolerated

    def try_to_tolerate(self, finding: OutOfRangeFinding) -> bool:
        """If the budget allows it, charge for a finding, and deliver it once for each of its samples that is new."""
        if self._why_not(finding):
            return False
        self.latest_tolerated = finding
        samples = _known_samples(finding)
        if not samples:
            self.charged.add(object())
            self._deliver(finding, key=None)
        for identity, sample in samples.items():
            if identity not in self.charged:
                self.charged.add(identity)
                holds_first_value = finding.sample is not None and finding.sample.identity == identity
                self._deliver(finding, ("tolerated", identity), None if holds_first_value else sample)
        return True

    def _deliver(self, finding: OutOfRangeFinding, key: object, other_sample: Sample | None = None) -> None:
        """A finding describes the batch's first bad value. Another sample's may be a different one."""
        count = f"tolerated bad targets ({self.used} of {self.limit}): "
        if other_sample is None:
            public = finding.for_programs("tolerated", count + self._reporter.message(finding, outcomes.TOLERATED))
        else:
            value = finding.value if finding.bad[0] == finding.bad[1] else None
            what = "a target that is out of range" if value is None else f"target {value}"
            rows = {"sample": other_sample.describe(), "where": finding.call.location(), "rank": finding.call.rank}
            message = format_message(f"{count}{finding.call.op} got {what}", rows, outcomes.TOLERATED)
            public = finding._replace(sample=other_sample, hint=None).for_programs("tolerated", message)
            public = dataclasses.replace(public, value=value)
        self._reporter.deliver(public, key)
