"""The exception and the warning that users see. They need no torch, so that any process can unpickle them."""

import copyreg


class GuardWarning(UserWarning):
    """A guard could not start, or had to override something that you chose."""

    __module__ = "gpuguard"


class OutOfRangeError(RuntimeError):
    """An operator was given a value that it cannot accept.

    Each attribute is a plain Python value, or None where it is unknown. The message repeats them all, because a
    DataLoader rebuilds a worker's error from its text alone.

    Attributes:
        op: The function that got the value, such as "cross_entropy".
        value: The first bad value.
        position: Its position in the tensor, in the shape that you passed.
        count: How many of the tensor's values are bad.
        filename, lineno: The innermost line outside torch, which may be a library's.
        caller: The file name and the number of the innermost line of your own code.
        sample: The index of the value's sample in the DataLoader's dataset.
        source: That sample's file.
        hint: The likely cause.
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


class NonFiniteError(FloatingPointError):
    """A loss or a gradient is NaN or infinite. `backward()` raises it, and only with `nan="raise"`.

    Each field is a plain Python value, or None where unknown.

    Attributes:
        op: torch's name for the operation in which the value began, such as "log". None if there are several suspects.
        module: The name in the model of the module that ran it.
        sample: The index in the DataLoader's dataset of the one sample that was bad.
        source: That sample's file.
        caller: The file and the line of the user's own code that led to the operation.
        filename: The file of the innermost line outside torch, which may be a library's.
        lineno: That line's number.
        hint: What to do about it.
    """

    __module__ = "gpuguard"

    def __init__(
        self,
        message: str = "",
        *,
        op: str | None = None,
        module: str | None = None,
        sample: int | None = None,
        source: str | None = None,
        caller: tuple[str, int] | None = None,
        filename: str | None = None,
        lineno: int | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(message)
        self.op = op
        self.module = module
        self.sample = sample
        self.source = source
        self.caller = caller
        self.filename = filename
        self.lineno = lineno
        self.hint = hint


class _PickledByFunction(type):
    """The metaclass of a class that pickle cannot look up by its name, and finds through `error_class` instead."""


class _AlsoIndexError(OutOfRangeError, IndexError, metaclass=_PickledByFunction):
    """It takes the name of its base, so that tracebacks and logs show one error."""

    __module__ = "gpuguard"
    __qualname__ = "OutOfRangeError"


_AlsoIndexError.__name__ = "OutOfRangeError"


def error_class(index_error: bool) -> type[OutOfRangeError]:
    """Return the class to raise. Where it replaces an IndexError of torch's, it is one too, for the user's handlers."""
    return _AlsoIndexError if index_error else OutOfRangeError


copyreg.pickle(_PickledByFunction, lambda _: (error_class, (True,)))  # type: ignore[arg-type, return-value]
