"""Copies the small fields of a batch or a sample into plain data. This runs for every batch, so it must be cheap."""

import contextlib
import itertools
import marshal
from typing import Any

from torch import Tensor

from . import array_copies
from .array_copies import Limits, copy_array, copy_tensor
from .layouts import (
    ARRAY,
    DICT,
    LIST,
    NUMBER,
    NUMPY_NUMBER,
    OBJECT,
    OPAQUE,
    PATH,
    TENSOR,
    TEXT,
    TUPLE,
    Kind,
    instance_attributes,
    items_of,
    kind_of,
    names_of,
)

#: The names and positions that lead to a field.
Path = tuple[str | int, ...]
#: A path, the item's position if the path has EACH, an encoding, a shape and the data.
Leaf = tuple[Path, int, str, tuple[int, ...], bytes]

#: Stands in a path for every item of a list of like things, such as the dicts of a detection batch.
EACH = "*"
#: The encoding of Python numbers and strings, and of lists of them. Any other encoding is a dtype's name.
PYTHON = "python"

BATCH_LIMITS = Limits(flat_integers=2**21, flat_rank=2, other_integers=2**18, floats=2**17)
SAMPLE_LIMITS = Limits(flat_integers=2**18, flat_rank=1, other_integers=2**12, floats=2**10)
# Once a snapshot has copied so many bytes, such as a list of images, it copies only what is as small as labels.
_MAX_BYTES = 2**22
_LIMITS_WHEN_FULL = Limits(flat_integers=2**12, flat_rank=2, other_integers=0, floats=2**8)

#: Takes the place of the notes on a batch's samples if the dataset itself has made the batch.
READY_BATCH = b"ready"

_MAX_DEPTH = 6
# How many containers and fields are looked at, in case a batch or a sample refers to something huge.
_MAX_VALUES = 4096
_MAX_VALUES_OF_SAMPLE = 512
_MAX_FIELDS = 64  # A larger dict is a vocabulary or a cache.
_MAX_POSITIONS = 8  # A longer list holds like things.
_MAX_TEXT = 512  # A longer string is no path and no id.
# The attribute in which a UserDict, such as a tokenizer's BatchEncoding, or a PyTorch Geometric graph keeps its fields.
_FIELD_STORES = ("data", "_store", "_mapping")
# These are as large as the token ids beside them, and never hold a label or an id.
_SKIPPED_FIELDS = frozenset({"attention_mask", "special_tokens_mask"})
# This version writes no back-references, which makes it the quickest.
_MARSHAL_VERSION = 2


class Snapshot:
    """Collects the leaves of one batch or sample. The caller must have disabled `__torch_function__`."""

    __slots__ = ("_batch_size", "_limits", "_values_left", "copied_bytes", "large", "leaves")

    def __init__(self, value: object, limits: Limits, batch_size: int = -1) -> None:
        """`batch_size` is given where a list of that length would have one item for each sample."""
        self.leaves: list[Leaf] = []
        #: The arrays of which only a probe was copied, by the position of their leaves.
        self.large: dict[int, object] = {}
        self.copied_bytes = 0
        self._limits = limits
        self._batch_size = batch_size
        self._values_left = _MAX_VALUES if limits is BATCH_LIMITS else _MAX_VALUES_OF_SAMPLE
        if type(value) is list and len(value) == 2 != batch_size and type(value[0]) is Tensor:
            # Most batches are a pair of inputs and labels, which needs none of the questions about lists.
            self._visit(value[0], (0,), 0)
            self._visit(value[1], (1,), 0)
        else:
            self._visit(value, (), 0)

    def _visit(self, value: Any, path: Path, item: int) -> None:
        self._values_left -= 1
        if self._values_left < 0 or len(path) > _MAX_DEPTH:
            return
        kind = kind_of(value)
        if kind is TENSOR or kind is ARRAY:
            copy = copy_tensor(value, self._limits) if kind is TENSOR else copy_array(value, self._limits)
            if copy is not None:
                dtype_name, shape, data, is_whole = copy
                if not is_whole:
                    self.large[len(self.leaves)] = value
                self._add((path, item, dtype_name, shape, data))
        elif kind is LIST or kind is TUPLE:
            self._visit_sequence(value, path, item)
        elif kind is DICT:
            self._visit_dict(value, path, item)
        elif kind is OBJECT:
            self._visit_object(value, path, item)
        elif kind is TEXT and str.__len__(value) > _MAX_TEXT:
            self._add((path, item, PYTHON, (str.__len__(value),), marshal.dumps("")))
        elif kind is not OPAQUE:
            self._add_python(_to_builtin(value, kind), path, item)

    def _add(self, leaf: Leaf) -> None:
        self.leaves.append(leaf)
        self.copied_bytes += len(leaf[-1])
        if self.copied_bytes > _MAX_BYTES:
            self._limits = _LIMITS_WHEN_FULL

    def _add_python(self, value: Any, path: Path, item: int) -> None:
        shape = (len(value),) if type(value) is str else ()
        try:
            self._add((path, item, PYTHON, shape, marshal.dumps(value, _MARSHAL_VERSION)))
        except ValueError:  # The list holds something else besides numbers.
            return

    def _visit_dict(self, fields: dict[Any, object], path: Path, item: int) -> None:
        if dict.__len__(fields) > _MAX_FIELDS:
            return
        for position, (name, value) in enumerate(list(dict.items(fields))):
            if type(name) is not str and type(name) is not int:
                name = str.__str__(name) if kind_of(name) is TEXT else position
            if name not in _SKIPPED_FIELDS:
                self._visit(value, (*path, name), item)

    def _visit_object(self, holder: object, path: Path, item: int) -> None:
        attributes = instance_attributes(holder)
        if "_store" in attributes and kind_of(attributes["_store"]) is OBJECT:
            attributes = instance_attributes(attributes["_store"])
        for name in _FIELD_STORES:
            if name in attributes and kind_of(attributes[name]) is DICT:
                return self._visit(attributes[name], path, item)
        public = {name: value for name, value in attributes.items() if type(name) is str and name[:1] != "_"}
        return self._visit_dict(public, path, item)

    def _visit_sequence(self, sequence: Any, path: Path, item: int) -> None:
        items = sequence if type(sequence) is list or type(sequence) is tuple else items_of(sequence)
        if not items:
            return
        names = range(len(items)) if items is sequence else names_of(sequence, len(items))
        is_record = type(names) is tuple or (not path and len(items) <= _MAX_POSITIONS and kind_of(sequence) is TUPLE)
        if not is_record and (_are_numbers(items, self._limits) or _are_short_texts(items)):
            self._add_python(items, path, item)
        elif is_record or not self._are_alike(items):
            for name, value in zip(names, items):  # noqa: B905  # The keyword `strict` makes the call slow.
                self._visit(value, (*path, name), item)
        elif len(items) <= max(self._batch_size, _MAX_FIELDS):
            self._visit_like_items(items, path, item)

    def _visit_like_items(self, items: Any, path: Path, item: int) -> None:
        """Share half of the remaining budget among the items, so that long annotations do not crowd out the labels."""
        values_left = self._values_left
        share = values_left // (2 * len(items))
        if not share:
            return
        is_outermost = EACH not in path
        for position, value in enumerate(items):
            self._values_left = share
            self._visit(value, (*path, EACH), position if is_outermost else item)
            values_left -= share - max(self._values_left, 0)
        self._values_left = values_left

    def _are_alike(self, items: list[object] | tuple[object, ...]) -> bool:
        """Return True for a list with one item for each sample or object, and False for fields by position."""
        if len(items) > _MAX_POSITIONS or len(items) == self._batch_size:
            return type(items[0]) is type(items[-1]) and not _are_fields(items)
        return kind_of(items[0]) is DICT and kind_of(items[-1]) is DICT


def _to_builtin(value: Any, kind: Kind) -> object:
    if kind is TEXT:
        return str.__str__(value)
    if kind is PATH:
        return str(value)
    return value.item() if kind is NUMPY_NUMBER else value


def _are_fields(items: Any) -> bool:
    """Return True for a list such as `[images, labels]`, which has as many items as a batch of two has samples."""
    if not 1 < len(items) <= _MAX_POSITIONS or kind_of(items[0]) is not TENSOR or kind_of(items[-1]) is not TENSOR:
        return False
    return array_copies.differ_in_dtype(items[0], items[-1])


def _are_numbers(items: Any, limits: Limits) -> bool:
    """Return True for a list of numbers, or a list of such lists, that is small enough to copy.

    A long one is judged by its two ends, since looking at every token would cost more than copying it.
    """
    count = len(items)
    first = items[0]
    last = items[-1]
    if type(first) is list and type(last) is list and first and last:
        count *= len(first)
        first = first[0]
        last = last[-1]
    elif count <= _MAX_POSITIONS:  # It may be a sample such as `[index, image, label]`.
        return kind_of(first) is NUMBER and all(kind_of(number) is NUMBER for number in items)
    is_float = type(first) is float
    size = count * (8 if is_float else 4)
    return kind_of(first) is NUMBER and kind_of(last) is NUMBER and limits.allows(size, 1, is_float)


def _are_short_texts(items: Any) -> bool:
    if type(items[0]) is not str or len(items) > _MAX_VALUES:
        return False
    return all(type(text) is str and len(text) <= _MAX_TEXT for text in items)


def is_list_of_samples(samples: object) -> bool:
    """Return False if a collate function is being given a batch that the dataset's `__getitems__` has made."""
    return type(samples) is list and not _are_fields(samples)


def pack_samples(samples: list[Any]) -> bytes:
    """Return notes on the samples that a collate function is about to get."""
    names = _plain_field_names(samples[0]) if samples and type(samples[0]) is dict else None
    if names:
        # Tokenised text is copied in one call, and is taken apart only after a finding.
        with contextlib.suppress(TypeError, ValueError):  # A later sample is unlike the first.
            columns = [list(map(dict.get, samples, itertools.repeat(name))) for name in names]
            return marshal.dumps((names, columns), _MARSHAL_VERSION)
    return marshal.dumps((None, [Snapshot(sample, SAMPLE_LIMITS).leaves for sample in samples]), _MARSHAL_VERSION)


def unpack_samples(notes: bytes) -> list[list[Leaf]]:
    """Return the leaves of each sample in the notes."""
    names, contents = marshal.loads(notes)
    if names is None:
        return list(contents)
    samples = (dict(zip(names, values, strict=True)) for values in zip(*contents, strict=True))
    return [Snapshot(sample, SAMPLE_LIMITS).leaves for sample in samples]


def _plain_field_names(sample: dict[Any, Any]) -> list[str] | None:
    """Return the names of the fields to note, if each is a number, a short string or a list of numbers."""
    for name, value in sample.items():
        kind = type(value)
        is_plain = kind is int or kind is float or (kind is str and len(value) <= _MAX_TEXT)
        if type(name) is not str or not (is_plain or (kind is list and value and _are_numbers(value, SAMPLE_LIMITS))):
            return None
    return [name for name in sample if name not in _SKIPPED_FIELDS]
