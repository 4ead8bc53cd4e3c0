"""Completes a finding with its sample and its hint, and makes a message or an error of it.

A bug in any of these steps costs detail, and never the finding itself.
"""

from collections.abc import Callable
from typing import Any

from .._diagnose import hints
from .._errors import OutOfRangeError, error_class
from .._findings import kinds
from .._findings.non_finite import NonFiniteFinding
from .._findings.out_of_range import CallInfo, OutOfRangeFinding
from .._findings.sample import Sample
from .._guard import Guard
from .._kernel.layout import KernelResult

#: Takes a finding and the checked array on the host, or None if that is gone.
FindSample = Callable[[OutOfRangeFinding, Any], Sample | None]
#: Takes a tensor that holds a NaN or an infinity and has a `grad_fn`, and says where that value began.
FindOrigin = Callable[[Any], NonFiniteFinding | None]


def finding_from_result(result: KernelResult, call: CallInfo, device: int) -> OutOfRangeFinding:
    """Return what is known of a bad value from the kernel's result alone, when its tensor is gone."""
    kind = kinds.KINDS[result.tag]
    if kind is kinds.OFFSET and 0 <= result.value <= result.high:
        kind = kinds.FALLING_OFFSET if any(result.position) else kinds.FIRST_OFFSET
    tensors = f"{kind.argument} {result.dtype} {list(result.shape)}, cuda:{device}"
    return OutOfRangeFinding(
        call, kind, result.value, result.position, result.shape, result.low, result.high, result.ignored, tensors
    )


class Reporter:
    def __init__(self, find_sample: FindSample, find_origin: FindOrigin) -> None:
        #: The guard that `status()` shows as failed after a bug here. Until one starts, a placeholder serves
        #: `check_targets`.
        self.guard = Guard()
        self.guard.name = "checks"
        self._find_sample = find_sample
        self._find_origin = find_origin

    def with_sample(self, finding: OutOfRangeFinding, values: Any = None) -> OutOfRangeFinding:
        """Return the finding with its sample, if that can be found. `values` is the checked array, on the host."""
        with self.guard.contain_internal_errors():
            return finding._replace(sample=self._find_sample(finding, values) or finding.sample)
        return finding

    def with_origin(self, finding: OutOfRangeFinding, tensor: Any) -> OutOfRangeFinding:
        """Return the finding with the place where its NaN or infinity began, if that can be found."""
        with self.guard.contain_internal_errors():
            origin = self._find_origin(tensor)
            return finding._replace(origin=origin.summary(), sample=origin.sample) if origin else finding
        return finding

    def _with_hint(self, finding: OutOfRangeFinding) -> OutOfRangeFinding:
        with self.guard.contain_internal_errors():
            return finding._replace(hint=hints.hint_for(finding))
        return finding

    def _format(self, finding: OutOfRangeFinding, outcome: str | None) -> str:
        with self.guard.contain_internal_errors():
            return finding.message(outcome)
        return f"{finding.call.op} got {finding.value} at {list(finding.position)}, which is out of range"

    def message(self, finding: OutOfRangeFinding, outcome: str | None) -> str:
        """Return the finding's text, closed by sentences from `outcomes`."""
        return self._format(self._with_hint(finding), outcome)

    def error(self, finding: OutOfRangeFinding, outcome: str | None, *, index_error: bool = False) -> OutOfRangeError:
        """Return the error to raise. With `index_error` it is an IndexError too."""
        finding = self._with_hint(finding)
        line = finding.call.line
        caller = finding.call.caller
        sample = finding.sample
        return error_class(index_error)(
            self._format(finding, outcome),
            op=finding.call.op,
            value=finding.value,
            position=finding.position,
            count=finding.stats.bad_count if finding.stats else None,
            filename=line.filename if line else None,
            lineno=line.lineno if line else None,
            hint=finding.hint,
            sample=sample.index if sample else None,
            source=sample.source if sample else None,
            caller=(caller.filename, caller.lineno) if caller else None,
        )
