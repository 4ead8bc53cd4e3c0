"""A NaN or an infinity, and where it began."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from .._errors import NonFiniteError
from .._torch.frames import SourceLine, describe_location
from .format import format_message
from .sample import Sample

Value = TypeVar("Value")


class SuspectOp(NamedTuple):
    """An operation in which the value may have begun."""

    op: str
    #: The module's name in its model. Where only a neighbour is known, it reads "after encoder.norm".
    module: str | None = None
    #: The innermost line outside torch.
    line: SourceLine | None = None
    #: The innermost line of the user's own code.
    caller: SourceLine | None = None

    @property
    def where(self) -> str | None:
        return describe_location(self.line, self.caller)

    def describe(self) -> str:
        return " ".join(filter(None, [self.op, self.module and f"({self.module})", self.where and f"at {self.where}"]))


class NonFiniteFinding(NamedTuple):
    """Plain data that keeps no tensor alive."""

    #: What is wrong, such as "the loss is NaN at step 12".
    problem: str
    #: A sentence that says where it began, unless there was no search.
    began: str | None = None
    suspects: tuple[SuspectOp, ...] = ()
    #: Operators that are less likely than the suspects, but could not be cleared.
    unlikely: tuple[str, ...] = ()
    #: The module that holds a bad parameter.
    parameters_module: str | None = None
    #: Where the first bad tensor is bad.
    position: str | None = None
    sample: Sample | None = None
    rank: str | None = None
    hint: str | None = None
    #: False if the suspects are only as far as the search got.
    names_origin: bool = True

    @property
    def module(self) -> str | None:
        return _agreed(suspect.module for suspect in self.suspects) or self.parameters_module

    def text(self, closing: str | None = None) -> str:
        rows = {
            **self._site_rows(),
            "or else": ", ".join(self.unlikely),
            "found": self.position,
            "sample": self.sample and self.sample.text,
            "rank": self.rank,
            "hint": self.hint,
        }
        return format_message(f"{self.problem}. {self.began}" if self.began else f"{self.problem}.", rows, closing)

    def follow_up(self) -> str:
        """Return the message that adds the lines, once a later forward pass has shown them."""
        ops = " and ".join(dict.fromkeys(suspect.op for suspect in self.suspects))
        return format_message(f"a later forward pass has shown the line of the {ops} above.", self._site_rows())

    def summary(self) -> str:
        """Return the finding as a few sentences, for the `origin` row of another one."""
        sites = "; ".join(suspect.describe() for suspect in self.suspects if suspect.module or suspect.where)
        return " ".join(filter(None, [self.began, sites and f"See {sites}.", self.hint]))

    def error(self, closing: str) -> NonFiniteError:
        line = _agreed(suspect.line for suspect in self.suspects)
        caller = _agreed(suspect.caller for suspect in self.suspects)
        return NonFiniteError(
            self.text(closing),
            op=_agreed(suspect.op for suspect in self.suspects) if self.names_origin else None,
            module=self.module,
            sample=self.sample.index if self.sample else None,
            source=self.sample.source if self.sample else None,
            caller=(caller.filename, caller.lineno) if caller else None,
            filename=line.filename if line else None,
            lineno=line.lineno if line else None,
            hint=self.hint,
        )

    def _site_rows(self) -> dict[str, str | None]:
        if len(self.suspects) > 1:
            return {"suspects": "; ".join(suspect.describe() for suspect in self.suspects)}
        return {"module": self.module, "where": _agreed(suspect.where for suspect in self.suspects)}


def _agreed(values: Iterable[Value]) -> Value | None:
    """Return the value if all are the same, and else None."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
