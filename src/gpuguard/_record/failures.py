"""What the recorder knows when a loader fails to deliver a batch."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

#: After so many seconds without a batch, Ctrl-C is told which samples the loop was waiting for.
LONG_WAIT = 1.0


class Cause(enum.Enum):
    #: The dataset raised in this process.
    READ = enum.auto()
    #: A worker raised, in the dataset or after it, and the loader has raised a copy of that error.
    READ_IN_WORKER = enum.auto()
    DEATH = enum.auto()
    TIMEOUT = enum.auto()
    INTERRUPT = enum.auto()


class Failure(NamedTuple):
    error: BaseException
    cause: Cause
    dataset: object
    length: int | None
    #: The samples that had been asked for. An index is None in a stream, and where it could not be copied.
    indices: list[Any]


#: It is pickled for a spawned worker, so it must be a module's function.
OnFailure = Callable[[Failure], None]
