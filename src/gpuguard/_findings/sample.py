"""Where in a dataset a value came from."""

from typing import NamedTuple


class Sample(NamedTuple):
    """What the record of batches says of a value's origin. A field is None unless it is certain."""

    #: The message's `sample` row, which is already printable.
    text: str
    #: The sample's index in the loader's dataset. A stream has none.
    index: int | None = None  # type: ignore[assignment]
    #: Its file.
    source: str | None = None
    #: Equal for the same sample in every epoch, and different for any other.
    identity: object = None
    #: The name or the position of the sample's field that held the value, as `audit` takes it for `key`.
    key: str | int | None = None
    #: What the loop added to the dataset's value on its way to the operator, as in `labels - 1`.
    shift: int = 0
    #: How many batches the same loader had delivered before this one, over all of its epochs.
    earlier_batches: int | None = None
    #: The dataset's own `classes`, if it has them.
    classes: tuple[str, ...] | None = None
    #: Every sample of the batch that holds any of the tensor's bad values, and not only its first. Empty if unknown.
    all_bad: tuple["Sample", ...] = ()
