"""A NaN or an infinity, and where it began."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .._errors import NonFiniteError
from .._torch.frames import SourceLine, describe_location
from .finding import Finding, Outcome
from .format import format_message
from .sample import Sample

Value = TypeVar("Value")


class SuspectOp(NamedTuple):
    """An operation in which the value may have begun."""

    op: str
    #: The name in its model of the module that ran it, if that is a fact.
    module: str | None = None
    #: The message's `module` row. Where only a neighbour is known, it reads "after encoder.norm".
    place: str | None = None
    #: The innermost line outside torch.
    line: SourceLine | None = None
    #: The innermost line of the user's own code.
    caller: SourceLine | None = None
    #: A number by which a later forward pass can recognise the operation, if its line is unknown.
    fingerprint: int | None = None
    #: Whether another operation of the same step has that number, as when a model runs twice.
    has_twin: bool = False

    @property
    def where(self) -> str | None:
        return describe_location(self.line, self.caller)

    def describe(self) -> str:
        return " ".join(filter(None, [self.op, self.place and f"({self.place})", self.where and f"at {self.where}"]))


class NonFiniteFinding(NamedTuple):
    """Plain data that keeps no tensor alive."""

    #: What is wrong, such as "the loss is NaN at step 12".
    problem: str
    step: int
    #: A sentence that says where it began, unless there was no search.
    began: str | None = None
    suspects: tuple[SuspectOp, ...] = ()
    #: False if the suspects are a guess, or only as far as the search got. They are then shown, and fill no field.
    names_origin: bool = False
    #: Operators that are less likely than the suspects, but could not be cleared.
    unlikely: tuple[str, ...] = ()
    #: The module that holds a bad parameter, as a field and as a row.
    parameters_module: str | None = None
    parameters_place: str | None = None
    #: The last losses, if they grew.
    losses: str | None = None
    #: Where the first bad tensor is bad.
    position: str | None = None
    sample: Sample | None = None
    rank: str | None = None
    hint: str | None = None

    def text(self, closing: str | None = None) -> str:
        only = self.suspects[0] if len(self.suspects) == 1 else None
        rows = {
            "losses": self.losses,
            "suspects": None if only else "; ".join(suspect.describe() for suspect in self.suspects),
            "module": only.place if only else self.parameters_place,
            "where": only and only.where,
            "or else": ", ".join(self.unlikely),
            "found": self.position,
            "sample": self.sample and self.sample.describe(),
            "rank": self.rank,
            "hint": self.hint,
        }
        return format_message(f"{self.problem}. {self.began}" if self.began else f"{self.problem}.", rows, closing)

    def summary(self) -> str:
        """Return the finding as a few sentences, for the `origin` row of another one."""
        sites = "; ".join(suspect.describe() for suspect in self.suspects if suspect.place or suspect.where)
        losses = self.losses and f"The loss was {self.losses}."
        return " ".join(filter(None, [self.began, losses, sites and f"See {sites}.", self.hint]))

    def as_finding(self, outcome: Outcome, closing: str | None = None) -> Finding:
        line = self._agreed(lambda suspect: suspect.line)
        return Finding(
            kind="non_finite",
            outcome=outcome,
            message=self.text(closing),
            hint=self.hint,
            op=self._agreed(lambda suspect: suspect.op),
            module=self._agreed(lambda suspect: suspect.module) or self.parameters_module,
            filename=line.filename if line else None,
            lineno=line.lineno if line else None,
            step=self.step,
            **(self.sample.facts() if self.sample else {}),
        )

    def error(self, closing: str) -> NonFiniteError:
        finding = self.as_finding("raised", closing)
        caller = self._agreed(lambda suspect: suspect.caller)
        shared = ("op", "module", "sample", "source", "filename", "lineno", "hint")
        fields = {name: getattr(finding, name) for name in shared}
        return NonFiniteError(finding.message, caller=(caller.filename, caller.lineno) if caller else None, **fields)

    def _agreed(self, field: Callable[[SuspectOp], Value]) -> Value | None:
        """Return a field of the suspects if it is a fact, which it is only if they all have the same value."""
        distinct = set(map(field, self.suspects))
        return distinct.pop() if self.names_origin and len(distinct) == 1 else None
