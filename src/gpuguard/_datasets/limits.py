"""When `skip_bad` stops a job, and its two findings: a skipped sample, and the error that stops the job."""

import enum
import math
from collections import Counter
from typing import NamedTuple

from .bad_sample import BadSample
from .channel import channel
from .judge import Judge, Judgement, TooManyBadSamplesError
from .report import format_rows, wrap_row

#: So many bad samples are skipped whatever the limit, since a share of a few means little.
ALWAYS_ALLOWED = 10
#: So many bad samples in a row stop the job whatever the limit, since the disk may have gone after a million good ones.
LONGEST_RUN = 100

#: A share is surely above another if chance alone would give it less often than this.
_CHANCE = 1e-6


class Fault(enum.Enum):
    UNREADABLE = enum.auto()
    NOT_FINITE = enum.auto()
    #: The label equals `num_classes`.
    JUST_PAST_THE_END = enum.auto()
    OUT_OF_RANGE = enum.auto()


class SkipRules(NamedTuple):
    """The arguments of `skip_bad`."""

    judge: Judge
    training: bool
    allow_nan: bool
    limit: float

    def fault(self, judgement: Judgement) -> BadSample | None:
        """Return why the sample must be skipped, or None if it may stay."""
        return judgement.bad or (None if self.allow_nan else judgement.non_finite)

    def kind_of(self, bad: BadSample) -> Fault:
        if bad.value is None:
            return Fault.UNREADABLE if bad.count is None else Fault.NOT_FINITE
        return Fault.JUST_PAST_THE_END if bad.value == self.judge.num_classes else Fault.OUT_OF_RANGE

    def reason_to_stop(
        self, counts: Counter[Fault], *, run: int, size: int | None, share: tuple[int, int] | None = None
    ) -> str | None:
        """Return the error's headline, or None if the job may go on. The numbers are those of distinct samples.

        `share` is the evidence about the samples still to come: so many were bad, among so many that were read.
        """
        bad, just_past_the_end = counts.total(), counts[Fault.JUST_PAST_THE_END]
        if run >= LONGEST_RUN:
            return f"skip_bad found {run:,} bad samples in a row"
        if bad <= ALWAYS_ALLOWED:
            return None
        found, allows = f"skip_bad found {bad:,} bad samples among the", f"than limit={self.limit:g} allows"
        if size is not None and bad > self.limit * size:
            return f"{found} {size:,} of the dataset, which is more {allows}"
        if share is not None and _is_far_above(self.limit, *share):
            return f"{found} {share[1]:,} read so far, which is far more {allows}"
        if just_past_the_end > ALWAYS_ALLOWED:
            return (
                f"skip_bad found label {self.judge.num_classes} in {just_past_the_end:,} samples. That is just past "
                "the last class, so it is a class and not damage, and no limit allows it"
            )
        return None


def _is_far_above(limit: float, bad: int, samples: int) -> bool:
    """Return whether so many random samples show the true share to be twice the limit or more, by Chernoff's bound."""
    share, other = bad / samples, min(2 * limit, (1 + limit) / 2)
    if share <= other or other == 0:
        return share > other
    divergence = share * math.log(share / other)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - other))
    return samples * divergence > -math.log(_CHANCE)


def advise(counts: Counter[Fault], on_labels: str) -> str:
    """Return what to do about each kind of fault that has occurred."""
    sentences = [on_labels] if counts[Fault.OUT_OF_RANGE] or counts[Fault.JUST_PAST_THE_END] else []
    if counts[Fault.NOT_FINITE]:
        sentences.append(
            "If the NaNs or infinities mark missing values or masks that the model handles, pass allow_nan=True. If "
            "not, look for a transform that makes them, such as a division by zero."
        )
    if counts[Fault.UNREADABLE]:
        sentences.append(
            "Repair or remove the samples that cannot be read, or raise `limit` if so many are expected. If all fail, "
            "check the dataset's paths, its code and `key`, and whether the disk or the server has gone. For a "
            "traceback, read one of them without skip_bad."
        )
    return " ".join(sentences)


def report_skip(
    key: object, text: str, bad: BadSample, dataset: str | None, rules: SkipRules, *, has_index: bool = True
) -> None:
    channel.report(
        key,
        outcome="skipped",
        message=f"skip_bad {'replaced' if rules.training else 'left out'} {text}",
        sample=bad.sample if has_index else None,
        source=bad.source,
        dataset=dataset,
        value=bad.value,
    )


def stop_error(headline: str, samples: list[str], conclusion: str, *, dataset: str | None, key: object) -> Exception:
    """Return the error to raise, which has been delivered as a finding."""
    message = format_rows(headline, {"bad samples": samples, "conclusion": wrap_row(conclusion)})
    channel.report(key, outcome="raised", message=message, hint=conclusion, dataset=dataset)
    return TooManyBadSamplesError(message)
