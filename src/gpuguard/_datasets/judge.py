"""Decides whether a sample is bad. `audit` and `skip_bad` share this judgement."""

import cmath
import errno
import math
import os
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._diagnose.files.introspect import is_a
from .._settings import integer
from .._signals import comes_from_signal_handler
from .bad_sample import BadSample, describe_place
from .error_text import describe_error
from .fields import is_numpy_like, leaves
from .labels import (
    Labels,
    MissingLabelError,
    extremes,
    find_label,
    locate_out_of_range,
    show_key,
    to_labels,
    validate_key,
)

#: The first value that is not finite, its position in its field, and how many the field has.
_Found = tuple[complex, tuple[int, ...], int]


class TooManyBadSamplesError(RuntimeError):
    """`skip_bad` has met more bad samples than it may skip."""


class ReadyBatchError(TypeError):
    """A dataset's `__getitems__` does not return one sample for each index."""


#: These are faults of the program or of the machine, and say nothing about a sample.
_NOT_THE_SAMPLES_FAULT = (
    NameError,
    ImportError,
    SyntaxError,
    MemoryError,
    torch.cuda.OutOfMemoryError,
    TooManyBadSamplesError,
    ReadyBatchError,
)
#: Libraries raise these under many types, so they are known by their words.
_WORDS_OF_THE_PROCESS = (
    *map(os.strerror, (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)),
    "Disk quota exceeded",
    "can't allocate memory",
    "can't start new thread",
    "CUDA error",
    "Cannot re-initialize CUDA",
)
_MOST_CAUSES = 8


def is_fault_of_the_process(error: BaseException, depth: int = _MOST_CAUSES) -> bool:
    """Return True if an exception, or one that it was raised from, says nothing about the sample being read."""
    has_words = any(words in str(error) for words in _WORDS_OF_THE_PROCESS)
    if has_words or isinstance(error, _NOT_THE_SAMPLES_FAULT) or comes_from_signal_handler(error):
        return True
    # An exception that the caller was already handling has no frames in common with the reading.
    cause = error.__cause__ or (error.__context__ if _was_caught_inside(error) else None)
    return cause is not None and depth > 0 and is_fault_of_the_process(cause, depth - 1)


def _was_caught_inside(error: BaseException) -> bool:
    """Return True if the error's `__context__` was caught in one of the error's own frames."""
    caught = error.__context__ and error.__context__.__traceback__
    return any(caught and frame is caught.tb_frame for frame, _ in traceback.walk_tb(error.__traceback__))


class Judgement(NamedTuple):
    """What was learnt of one sample."""

    #: Why the sample cannot be read, or which of its labels is out of range.
    bad: BadSample | None = None
    #: Where it holds a NaN or an infinity.
    non_finite: BadSample | None = None
    #: Its labels, if it has any, and the lowest and the highest of those that are not ignored.
    labels: Labels | None = None
    extremes: tuple[int, ...] = ()
    #: The exception that made it bad, if one did.
    error: Exception | None = None

    @property
    def lacks_label(self) -> bool:
        return isinstance(self.error, MissingLabelError)


class Judge:
    """Holds the user's criteria, which it validates, and applies them to one sample at a time."""

    def __init__(self, num_classes: int | None, key: object, ignore_index: int | None) -> None:
        self.num_classes = None if num_classes is None else integer("num_classes", num_classes)
        self.key = validate_key(key)
        self.ignore_index = None if ignore_index is None else integer("ignore_index", ignore_index)
        if self.num_classes is not None and self.num_classes < 1:
            raise ValueError(f"num_classes must be at least 1, not {self.num_classes}.")
        if self.num_classes is None and (self.key is not None or self.ignore_index not in (None, -100)):
            name = "ignore_index" if self.key is None else "key"
            raise ValueError(
                f"{name} was given without num_classes, so no label would be checked. "
                f"Pass num_classes too, or leave {name} out if the data has no class labels."
            )

    def judge(self, index: int, sample: Any) -> Judgement:
        """Judge a sample that was read."""
        non_finite = None
        try:
            if sample is None:  # Many datasets return None for a file that they could not read.
                raise TypeError("the sample is None")
            non_finite = find_non_finite(index, sample)
            if self.num_classes is None:
                return Judgement(None, non_finite)
            labels = to_labels(find_label(sample, self.key))
        except Exception as error:
            return self.judge_error(index, error)._replace(non_finite=non_finite)
        bad = None
        ends = extremes(labels, self.ignore_index)
        if ends and (ends[0] < 0 or ends[-1] >= self.num_classes):
            value, position, count = locate_out_of_range(labels, self.num_classes, self.ignore_index)
            bad = BadSample(index, value=value, position=position, count=count)
        return Judgement(bad, non_finite, labels, ends)

    def judge_error(self, index: int, error: Exception) -> Judgement:
        """Judge a sample that raised an exception, or raise that again if the sample is not at fault."""
        if is_fault_of_the_process(error):
            raise error
        text = f"ValueError: {error}" if isinstance(error, MissingLabelError) else describe_error(error)
        return Judgement(BadSample(index, error=text), error=error)


def find_non_finite(index: int, sample: Any) -> BadSample | None:
    """Return the record of the first field that holds a NaN or an infinity.

    A PIL image is decoded on the way, so a truncated file raises here and not later in the collate function.
    """
    for keys, leaf in leaves(sample):
        if isinstance(leaf, Tensor):
            found = _find_in_tensor(leaf)
        elif isinstance(leaf, float):
            found = None if math.isfinite(leaf) else (leaf, (), 1)
        else:
            found = _find_in_array(leaf) if is_numpy_like(leaf) else None
        if found is not None:
            value, position, count = found
            error = "NaN" if cmath.isnan(value) else "infinity"
            error += " in sample" + "".join(f"[{show_key(key)}]" for key in keys) + describe_place(position, count)
            return BadSample(index, position=position, count=count, error=error)
    return None


def _find_in_tensor(tensor: Tensor) -> _Found | None:
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex) or tensor.is_meta:
        return None
    if tensor.is_nested:
        found = next(filter(None, map(_find_in_tensor, tensor.unbind())), None)
        return found and (found[0], (), found[2])
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if dtype.itemsize == 1:  # The 8-bit floats have no sum.
        tensor = tensor.float()
    # A sum is far faster than `isfinite`. It can overflow, which in half precision it often would.
    total = tensor.sum(dtype=torch.float32) if dtype is torch.float16 else tensor.sum()
    return None if cmath.isfinite(total.item()) else _first(tensor, (~tensor.isfinite()).nonzero())


def _find_in_array(value: Any) -> _Found | None:
    if is_a(value, "PIL.Image", "Image"):
        value.load()
        if value.mode != "F":
            return None
    import numpy as np

    array = np.asarray(value)
    if array.dtype.kind not in "fc" or np.count_nonzero(is_finite := np.isfinite(array)) == array.size:
        return None
    return _first(array, np.argwhere(~is_finite))


def _first(values: Any, positions: Any) -> _Found | None:
    if not len(positions):
        return None
    position = tuple(positions[0].tolist())
    return values[position].item(), position, len(positions)
