"""The budget of `tolerate`: which findings are tolerated, and what each of them costs."""

from ..._findings import kinds, outcomes
from ..._findings.out_of_range import OutOfRangeFinding
from ..._findings.sample import Sample
from ..._guard import warn
from ..._torch.private.state import gradients_are_off
from ..reporter import Reporter
from .charges import Charges
from .tolerated import known_samples

_MAX_NAMED = 8


class ToleranceBudget:
    """A known sample costs 1, however often it comes back. So does each call whose samples are not all known.

    Samples are counted, and not the calls that bring new ones, so that the count does not depend on the shuffling, and
    a wrong class count uses it up even in a dataset of a few batches. But `tolerate=N` always lets the first N calls
    through, however many bad samples they hold, because programs rely on that.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        #: The `tolerate` setting that is in force.
        self.limit = 0
        #: Each `install()` and each scope has its own.
        self.charged = Charges()

    @property
    def used(self) -> int:
        return len(self.charged.items)

    def _charges(self, finding: OutOfRangeFinding) -> set[object]:
        """Return what tolerating a finding would add to `charged`."""
        samples = known_samples(finding)
        return samples.keys() - self.charged.items if samples else {object()}

    def why_not(self, finding: OutOfRangeFinding, any_target_left: bool) -> str | None:
        """Return why a finding cannot be tolerated, or None if it can."""
        if finding.kind is kinds.ID:
            return outcomes.BECAUSE_IT_IS_AN_ID
        if finding.kind is not kinds.TARGET or finding.ignored is None:
            return outcomes.BECAUSE_NO_IGNORE_INDEX
        if self.charged.calls >= self.limit and self.used + len(self._charges(finding)) > self.limit:
            return outcomes.BECAUSE_LIMIT_REACHED.format(self.limit)
        return None if any_target_left else outcomes.BECAUSE_NO_TARGET_LEFT

    def why_not_here(self, finding: OutOfRangeFinding) -> str:
        """Return why a finding was not tolerated, for a call that got no sanitized copy and is still on the stack."""
        no_copy = outcomes.BECAUSE_NO_GRAD if gradients_are_off() else outcomes.BECAUSE_NOT_EAGER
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
        """Charge for a finding and warn of it, unless all of its samples have been charged before."""
        charges = self._charges(finding)
        self.charged.calls += 1
        if not charges:
            return
        self.charged.items |= charges
        new_samples = [sample for key, sample in known_samples(finding).items() if key in charges]
        message = self._reporter.message(_naming_all(finding, new_samples), outcomes.TOLERATED)
        warn(f"gpuguard tolerated bad targets ({self.used} of {self.limit}): {message}", must_be_seen=True)


def _naming_all(finding: OutOfRangeFinding, samples: list[Sample]) -> OutOfRangeFinding:
    """Return the finding with these samples added to its `sample` row, which names only that of the first bad value."""
    first = finding.sample
    others = [sample.text for sample in samples if first and sample.identity != first.identity]
    if first is None or not others:
        return finding
    names = "; ".join(others[:_MAX_NAMED])
    if len(others) > _MAX_NAMED:
        names += f"; and {len(others) - _MAX_NAMED} more"
    text = f"{first.text}. Also bad: {names}" if first.identity else names
    return finding._replace(sample=first._replace(text=text))
