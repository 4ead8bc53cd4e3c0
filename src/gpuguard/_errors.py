"""The exception and the warning that users see. Free of torch, so that any process can unpickle them."""

import copyreg


class GuardWarning(UserWarning):
    """A guard could not start, or had to override something that you chose."""

    __module__ = "gpuguard"


class OutOfRangeError(RuntimeError):
    """An operator was given a value that it cannot accept.

    Each field is a plain Python value, or None where unknown. The message repeats them all,
    because a DataLoader rebuilds a worker's error from its text alone.
    """

    __module__ = "gpuguard"

    def __init__(
        self,
        message: str = "",
        *,
        op: str | None = None,
        value: float | None = None,
        position: tuple[int, ...] | None = None,
        count: int | None = None,
        filename: str | None = None,
        lineno: int | None = None,
        hint: str | None = None,
        sample: int | None = None,
        source: str | None = None,
        caller: tuple[str, int] | None = None,
    ) -> None:
        super().__init__(message)
        self.op = op
        self.value = value
        self.position = position
        self.count = count
        self.filename = filename
        self.lineno = lineno
        self.hint = hint
        self.sample = sample
        self.source = source
        self.caller = caller


class _PickledByFunction(type):
    """The metaclass of a class that pickle cannot look up by name."""


class _AlsoIndexError(OutOfRangeError, IndexError, metaclass=_PickledByFunction):
    __module__ = "gpuguard"
    __qualname__ = "OutOfRangeError"


_AlsoIndexError.__name__ = "OutOfRangeError"


def error_class(index_error: bool) -> type[OutOfRangeError]:
    """The class to raise. It stays an IndexError where it replaces one, for the user's handlers."""
    return _AlsoIndexError if index_error else OutOfRangeError


copyreg.pickle(_PickledByFunction, lambda _: (error_class, (True,)))  # type: ignore[arg-type, return-value]
