"""A value that is out of range and what is known of it, as plain data that keeps no tensor alive."""

import math
from typing import TYPE_CHECKING, NamedTuple

from .._text import printable
from .._torch.frames import SourceLine, describe_location
from . import outcomes
from .finding import Finding, Outcome
from .format import format_message
from .kinds import ValueKind
from .sample import Sample

if TYPE_CHECKING:
    from .._torch.modules import ModuleName

_DO_NOT_SKIP_ALONE = "Do not skip the batch on this rank alone: the other ranks would wait for it."


class CallInfo(NamedTuple):
    """A call of an operator."""

    #: The name by which the user knows the operator, such as `cross_entropy`.
    op: str
    #: The innermost line outside torch.
    line: SourceLine | None = None
    #: The innermost line outside all installed packages.
    caller: SourceLine | None = None
    #: The running module.
    module: "ModuleName | None" = None
    rank: str | None = None
    #: For an asynchronous finding in a library, whose own `caller` is lost: that of the line's first call.
    first_caller: SourceLine | None = None

    def location(self) -> str | None:
        """Return a message's `where` row."""
        location = describe_location(self.line, self.caller)
        if self.caller is None and self.first_caller:
            return f"{location}, first called from {describe_location(self.first_caller, None)}"
        return location


class ValueStats(NamedTuple):
    """What a pass over the whole array found. The ignored value counts as neither good nor bad."""

    bad_count: int
    #: The smallest and the largest of the bad values, and of the good ones.
    bad: tuple[float, float]
    good: tuple[float, float] | None
    #: The largest bad value that is below 255.
    largest_below_255: float | None = None
    #: The first value of the row, if the row counts up by one to the first bad value, as position ids do.
    counts_up_from: int | None = None
    has_ignored: bool = False


class OutOfRangeFinding(NamedTuple):
    call: CallInfo
    kind: ValueKind
    value: float
    position: tuple[int, ...]
    shape: tuple[int, ...]
    #: The lowest and the highest valid value, and one more that is valid, such as `ignore_index`.
    low: float
    high: float
    ignored: int | None
    #: The dtypes and shapes of the call's tensors, and their device.
    tensors: str = ""
    #: None for an asynchronous finding, whose tensor is gone.
    stats: ValueStats | None = None
    #: For a deferred finding with no stats: whether its sanitized copy may hold nothing but the ignored value.
    no_target_left: bool = False
    #: How many calls of the same line have passed since it last had a bad value, and whether it never had one.
    clean_calls: int = 0
    is_first: bool = True
    #: The number of the first backward pass after the call, and whether the call ran under no_grad or inference_mode.
    step: int | None = None
    gradients_are_off: bool = False
    #: What the user calls the array, as given to `check_targets`.
    name: str | None = None
    #: For one of CuPy's indices, the axis that it indexes.
    axis: int | None = None
    #: The message of torch's own error, if ours takes its place. Programs and their tests look for those words.
    torch_says: str | None = None

    # A detector leaves the rest to the diagnosis.
    job_has_dataset: bool = False
    sample: Sample | None = None
    #: What was unusual about the latest batches, where no sample matches.
    lead: str | None = None
    #: Where a value that is not finite began.
    origin: str | None = None
    hint: str | None = None

    @property
    def size(self) -> float:
        """The number of classes, rows or elements."""
        return self.high + 1

    @property
    def bad(self) -> tuple[float, float]:
        """The smallest and the largest bad value that is known."""
        return self.stats.bad if self.stats else (self.value, self.value)

    @property
    def good(self) -> tuple[float, float] | None:
        """The smallest and the largest valid value, if any is known."""
        return self.stats.good if self.stats else None

    def sample_row(self) -> str | None:
        """Return a message's `sample` row, or None if no sample matches the value."""
        return self.sample.describe() if self.sample and self.sample.text else None

    def for_programs(self, outcome: Outcome, message: str) -> Finding:
        """Return the public form, which holds only the facts and the hint."""
        line = self.call.line
        return Finding(
            kind="out_of_range",
            outcome=outcome,
            message=message,
            hint=self.hint,
            op=self.call.op,
            value=self.value,
            module=self.call.module.path if self.call.module else None,
            filename=line.filename if line else None,
            lineno=line.lineno if line else None,
            step=None if self.gradients_are_off else self.step,
            **(self.sample.facts() if self.sample else {}),
        )

    def message(self, outcome: str | None) -> str:
        """Return the whole text, closed by sentences from `outcomes`."""
        call = self.call
        rank = call.rank
        if rank and outcome != outcomes.TOLERATED:
            rank = f"{rank}. {_DO_NOT_SKIP_ALONE}"
        rows = {
            "allowed": self._allowed(),
            "found": self._found(),
            "origin": self.origin,
            "sample": self.sample_row(),
            "lead": self.lead,
            "tensors": self.tensors,
            "module": call.module.text if call.module else None,
            "where": call.location(),
            "rank": rank,
            "torch": self.torch_says and printable(self.torch_says.partition("\n")[0]),
            "hint": self.hint,
        }
        return format_message(f"{call.op} got {self._fill(self.kind.problem)}", rows, outcome)

    def _value_as_text(self) -> str:
        """Return the value in few digits, but in enough that it is seen to be out of range."""
        if isinstance(self.value, int):
            return str(self.value)
        spellings = (f"{self.value:.{digits}g}" for digits in range(4, 18))
        return next((text for text in spellings if not self.low <= float(text) <= self.high), str(self.value))

    def _fill(self, template: str) -> str:
        endings = {"s": "", "es": "", "are": "is"} if self.size == 1 else {"s": "s", "es": "es", "are": "are"}
        return template.format(value=self._value_as_text(), low=self.low, high=self.high, size=self.size, **endings)

    def _allowed(self) -> str:
        allowed = self._fill(self.kind.allowed) if self.low <= self.high else "nothing"
        return allowed if self.ignored is None else f"{allowed}, or ignore_index={self.ignored}"

    def _found(self) -> str:
        element = printable(self.name or self.kind.argument)
        if self.position:
            element += str(list(self.position))
        if self.axis is not None:
            element += f", for axis {self.axis}"
        if self.stats is None:
            return f"a bad value at {element}; there may be more"
        total = math.prod(self.shape)
        if self.stats.bad_count > 1:
            return f"{self.stats.bad_count:,} of {total:,} values are bad; the first is {element}"
        return f"1 of {total:,} {'value' if total == 1 else 'values'} is bad: {element}"
