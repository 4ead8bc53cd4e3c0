"""Finds a sample's label by the user's `key` or by convention, turns it into integers, and checks their range."""

import array
import contextlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .._text import printable
from .fields import fields_of, is_numpy_like

_LABEL_NAMES = ("label", "labels", "target", "mask")
# Beside one of these, a field called "mask" may well be an attention mask.
_OTHER_LABEL_NAMES = ("targets", "y", "label_ids")

_NAME = re.compile(r"[\w./-]{1,40}")

Key = str | int | Callable[[Any], object] | None
#: One class label, or a CPU tensor of them: a mask, or token ids.
Labels = int | Tensor

_INTEGER_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


class MissingLabelError(ValueError):
    """The sample lacks the field that `key` names, or has no field that is obviously the label."""


def validate_key(key: object) -> Key:
    """Return the key, with a NumPy integer made an int. Raise TypeError for anything that is no key."""
    if isinstance(key, SupportsIndex) and not isinstance(key, bool):
        return operator.index(key)
    if key is None or isinstance(key, str) or callable(key):
        return key
    raise TypeError(f"key must be a name, a position or a function, not {type(key).__name__}.")


def show_key(key: object) -> str:
    """Return a field's name or position. Any other key may be a sample's text, which is private."""
    return repr(key) if type(key) is int or (type(key) is str and _NAME.fullmatch(key)) else "..."


def find_label(sample: Any, key: Key) -> Any:
    """Return the sample's label, or raise MissingLabelError."""
    if callable(key):
        return key(sample)
    if key is None and type(sample) is tuple and len(sample) == 2 and type(sample[1]) in (int, Tensor):
        return sample[1]  # This is by far the most common case.
    is_sequence = isinstance(sample, (tuple, list))
    if isinstance(key, int) and not isinstance(sample, Mapping):
        length = len(sample) if is_sequence or getattr(sample, "ndim", 0) > 0 else 0
        if -length <= key < length:
            return sample[key]

    fields = fields_of(sample)
    names = [name for name in (_LABEL_NAMES if key is None else [key]) if name in fields]
    if key is None and names == ["mask"]:
        names += [name for name in _OTHER_LABEL_NAMES if name in fields]
    if len(names) == 1:
        return fields[names[0]]
    if is_sequence and len(fields) in (1, 2) and not names:
        if isinstance(sample[-1], Mapping):  # A detection sample is (image, {"boxes": ..., "labels": ...}).
            return find_label(sample[-1], key)
        if key is None:
            return sample[-1]
    if key is None and not fields and not isinstance(sample, Mapping):
        return sample

    problem = "No one field is obviously the label" if key is None else f"There is no field {key!r}"
    listed = ", ".join(f"{show_key(name)} ({type(value).__name__})" for name, value in fields.items())
    contents = f"has {listed}" if fields else f"is a {type(sample).__name__} with no fields"
    raise MissingLabelError(
        f"{problem}: a sample {printable(contents, 600)}. Pass the label's name or position as key=, or a function."
    )


def to_labels(label: Any) -> Labels:
    """Return the label as an int or an integer tensor. Raise if it is anything but whole numbers."""
    if type(label) is int:
        return label
    tensor = _to_tensor(label)
    if tensor.is_floating_point():
        whole = tensor.long()
        fractions = tensor[(whole != tensor) | tensor.isinf()]
        if len(fractions):
            raise ValueError(f"the label holds {fractions[0].item():.7g}, which is not a whole number")
        tensor = whole
    return tensor if tensor.ndim else int(tensor.item())


def _to_tensor(value: Any) -> Tensor:
    """Return a plain CPU tensor of a dtype that every operator takes. Lists of unequal length are joined."""
    if isinstance(value, Tensor):
        if value.is_complex() or value.is_nested or value.layout != torch.strided:
            raise TypeError("the label is not a dense tensor of whole numbers")
        if type(value) is not Tensor or not value.is_cpu or value.requires_grad:
            value = value.as_subclass(Tensor).detach().cpu()
        if value.dtype in _INTEGER_DTYPES:
            return value  # type: ignore[no-any-return]
        return value.double() if value.is_floating_point() else value.long()  # type: ignore[no-any-return]
    if isinstance(value, list | tuple | range):
        return _sequence_to_tensor(value)
    if is_numpy_like(value):
        import numpy as np

        values = np.asarray(value)
        if values.dtype.kind not in "biuf":
            return _to_tensor(values.tolist())
        # torch takes no read-only memory, negative strides or foreign byte order, so such an array is copied.
        dtype = np.float64 if values.dtype.kind == "f" else np.uint8 if values.dtype == np.uint8 else np.int64
        return torch.from_numpy(np.require(values, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"]))
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu")
    kind = "None" if value is None else f"a {type(value).__name__}"
    raise TypeError(f"the label is {kind}, not a whole number")


def _sequence_to_tensor(values: Sequence[Any]) -> Tensor:
    if not values:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    if isinstance(values[0], int):
        # For a list of token ids, `array` is several times faster than `torch.tensor`. It refuses a float.
        with contextlib.suppress(TypeError):
            return torch.frombuffer(array.array("q", values), dtype=torch.int64)
    rows = [_to_tensor(value) for value in values]
    if len({row.shape for row in rows}) == 1:
        return torch.stack(rows)
    return torch.cat([row.reshape(-1) for row in rows])


def extremes(labels: Labels, ignore_index: int | None) -> tuple[int, ...]:
    """Return the lowest and the highest label that is not ignored, or nothing if there is none."""
    if isinstance(labels, int):
        return () if labels == ignore_index else (labels,)
    if not labels.numel():
        return ()
    low, high = _min_and_max(labels)
    if ignore_index not in (low, high):
        return low, high
    if low == high:
        return ()
    if high - low > 255:
        other_end = high if ignore_index == low else low
        return _min_and_max(labels.masked_fill(labels == ignore_index, other_end))

    # Most masks hold their void marker, and byte arithmetic finds the label next to it several times faster than a
    # comparison would. Adding an offset wraps the marker around to the other end of the range of a byte.
    narrow = labels.to(torch.uint8)
    if ignore_index == low:
        return low + 1 + int(narrow.add(-(low + 1) % 256).amin().item()), high
    return low, high - 256 + int(narrow.add(-high % 256).amax().item())


def _min_and_max(labels: Tensor) -> tuple[int, int]:
    low, high = labels.aminmax()
    return int(low.item()), int(high.item())


def locate_out_of_range(labels: Labels, num_classes: int, ignore_index: int | None) -> tuple[int, tuple[int, ...], int]:
    """Return the first label that is out of range, its position, and how many there are. There must be one."""
    if isinstance(labels, int):
        return labels, (), 1
    labels = labels.long()  # Compared with bytes, -100 would equal 156.
    is_bad = (labels < 0) | (labels >= num_classes)
    if ignore_index is not None:
        is_bad &= labels != ignore_index
    positions = is_bad.nonzero()
    first = tuple(positions[0].tolist())
    return int(labels[first]), first, len(positions)
