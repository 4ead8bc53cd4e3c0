"""A bad value and its surroundings, as plain data that keeps no tensor alive."""

from typing import NamedTuple

from .kinds import Role


class Place(NamedTuple):
    filename: str
    lineno: int
    function: str


class Site(NamedTuple):
    """A call of an operator."""

    op: str
    place: Place | None = None  # the innermost line outside torch
    caller: Place | None = None  # the innermost line outside installed packages
    module: str | None = None  # its name in the model, or its class if it is the model
    rank: str | None = None  # only in a job with several


class Survey(NamedTuple):
    """What a pass over the whole tensor found. The extremes leave out the ignored value."""

    bad_count: int
    bad: tuple[float, float]
    good: tuple[float, float] | None
    largest_below_255: float | None = None  # of the bad values
    counts_up_from: int | None = None  # set if the row runs start, start + 1, ... to the first bad value
    has_ignored: bool = False


class Model(NamedTuple):
    """The state of the model that made a value which is not finite."""

    name: str
    dtype: str
    not_finite: str | None  # the first such parameter
    is_finite: bool  # False too if some parameters could not be read


class Sample(NamedTuple):
    """Where in a dataset the bad value came from."""

    text: str  # the message's `sample` row
    index: int | None = None  # type: ignore[assignment]  # in the loader's dataset, and only if certain
    source: str | None = None  # its file


class Finding(NamedTuple):
    site: Site
    role: Role
    value: float
    position: tuple[int, ...]
    shape: tuple[int, ...]
    low: float
    high: float
    ignored: int | None
    tensors: str = ""
    survey: Survey | None = None  # None if reported late: the tensor is gone by then
    clean_calls: int = 0  # at this site, before this one
    sample: Sample | None = None
    name: str | None = None  # what the user calls the array
    model: Model | None = None
    in_graph_layer: bool = False  # the code that made the call works on an edge list

    @property
    def size(self) -> float:
        return self.high + 1

    @property
    def bad(self) -> tuple[float, float]:
        return self.survey.bad if self.survey else (self.value, self.value)

    @property
    def good(self) -> tuple[float, float] | None:
        return self.survey.good if self.survey else None
