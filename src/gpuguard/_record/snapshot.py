"""Copies the small fields of a batch or a sample into plain data. This runs for every batch, so it must be cheap."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from . import array_copies
from .array_copies import Copy, Limits, copy_array, copy_tensor
from .layouts import instance_attributes, items_of, kind_of
from .plain_values import pack, pack_unseen, unpack

#: The names and positions that lead to a field.
Path = tuple[str | int, ...]
#: A path, the item's position if the path has EACH, an encoding, a shape and the bytes.
Leaf = tuple[Path, int, str, tuple[int, ...], Any]

#: Stands in a path for every item of a list of like things, such as the dicts of a detection batch.
EACH = "*"
#: The encoding of Python numbers and strings, and of lists of them. Any other encoding is a dtype's name.
PYTHON = "python"

BATCH_LIMITS = Limits(flat_integers=2**21, flat_rank=2, other_integers=2**18, floats=2**17)
SAMPLE_LIMITS = Limits(flat_integers=2**18, flat_rank=1, other_integers=2**12, floats=2**10)
# Once a snapshot has cost so many bytes, as with a list of images, it copies only what is as small as labels.
_BYTES_WHEN_FULL = 2**22
_LIMITS_WHEN_FULL = Limits(flat_integers=2**12, flat_rank=2, other_integers=0, floats=2**8)
_MAX_BYTES = 7 * 2**20
_MAX_BYTES_OF_NOTES = 2**22
# Work counts as bytes too, so that the same budgets bound the time.
_BYTES_FOR_A_VISIT = 64
_BYTES_FOR_AN_ITEM = 8

_MAX_DEPTH = 6
# How many containers and fields are looked at, in case a batch or a sample refers to something huge.
_MAX_VALUES = 4096
_MAX_VALUES_OF_SAMPLE = 512
_MAX_FIELDS = 64  # A larger dict is a vocabulary or a cache.
_MAX_POSITIONS = 8  # A longer list holds like things.
_MAX_TEXT = 512  # A longer string is no path and no id.
# A key that is longer, or has more spaces, may be a sample's text, and messages show the names of fields.
_MAX_NAME = 64
_MAX_SPACES_IN_NAME = 2
# The attribute in which a UserDict, such as a tokenizer's BatchEncoding, or a PyTorch Geometric graph keeps its fields.
_FIELD_STORES = ("data", "_store", "_mapping")
# These are as large as the token ids beside them, and never hold a label or an id.
_SKIPPED_FIELDS = frozenset({"attention_mask", "special_tokens_mask"})


class Snapshot:
    """Collects the leaves of one batch or sample. The caller must have disabled `__torch_function__`."""

    def __init__(self, value: Any, limits: Limits, batch_size: int = -1, is_stacked: bool = False) -> None:
        """`batch_size` is given where a list of that length would have one item for each sample.

        `is_stacked` says that torch's `default_collate` has made the value.
        """
        self.leaves: list[Leaf] = []
        #: The arrays of which only a probe was copied, by the position of their leaves.
        self.large: dict[int, object] = {}
        #: The bytes that were copied, and something for the lists that were looked through.
        self.cost = 0
        self.values_left = _MAX_VALUES if limits is BATCH_LIMITS else _MAX_VALUES_OF_SAMPLE
        self._limits = limits
        self._batch_size = batch_size
        # Most batches are a few stacked fields, which need none of the questions about lists and about memory.
        if is_stacked and type(value) is list and 0 < len(value) <= _MAX_POSITIONS and type(value[0]) is Tensor:
            for position, field in enumerate(value):
                if type(field) is Tensor:
                    self._add_array(field, copy_tensor(field, limits, True), (position,), 0)
                else:
                    self._visit(field, (position,), 0)
        else:
            self._visit(value, (), 0)

    def _visit(self, value: Any, path: Path, item: int) -> None:
        self.values_left -= 1
        if self.values_left < 0 or len(path) > _MAX_DEPTH or self.cost > _MAX_BYTES:
            return
        if self.cost > _BYTES_WHEN_FULL:
            self._limits = _LIMITS_WHEN_FULL
        kind = "tensor" if type(value) is Tensor else kind_of(value)
        if kind in ("tensor", "array"):
            copy = copy_tensor(value, self._limits) if kind == "tensor" else copy_array(value, self._limits)
            self._add_array(value, copy, path, item)
        elif kind in ("list", "tuple"):
            self._visit_sequence(value, path, item)
        elif kind == "dict":
            self._visit_dict(value, path, item)
        elif kind == "object":
            self._visit_object(value, path, item)
        elif kind in ("text", "path"):
            text = value if kind == "text" else str(value)
            length = str.__len__(text)
            self._add_python(pack(str.__str__(text) if length <= _MAX_TEXT else ""), path, item, (length,))
        elif kind is not None:
            self._add_python(pack(value.item() if kind == "numpy number" else value), path, item)

    def _add_array(self, array: object, copy: Copy | None, path: Path, item: int) -> None:
        if copy is not None:
            dtype_name, shape, data, is_whole = copy
            if not is_whole:
                self.large[len(self.leaves)] = array
            self.leaves.append((path, item, dtype_name, shape, data))
            self.cost += len(data)

    def _add_python(self, data: bytes, path: Path, item: int, shape: tuple[int, ...] = ()) -> None:
        self.leaves.append((path, item, PYTHON, shape, data))
        self.cost += len(data)

    def _visit_dict(self, fields: Any, path: Path, item: int) -> None:
        if dict.__len__(fields) > _MAX_FIELDS:
            return
        for position, (name, value) in enumerate(list(dict.items(fields))):
            if type(name) is not int:
                if type(name) is not str:
                    name = str.__str__(name) if kind_of(name) == "text" else None
                if name is None or len(name) > _MAX_NAME or name.count(" ") > _MAX_SPACES_IN_NAME:
                    name = position
            if name not in _SKIPPED_FIELDS:
                self._visit(value, (*path, name), item)

    def _visit_object(self, holder: object, path: Path, item: int) -> None:
        attributes = instance_attributes(holder)
        if "_store" in attributes and kind_of(attributes["_store"]) == "object":
            attributes = instance_attributes(attributes["_store"])
        for name in _FIELD_STORES:
            if name in attributes and kind_of(attributes[name]) == "dict":
                return self._visit_dict(attributes[name], path, item)
        public = {name: value for name, value in list(attributes.items()) if type(name) is str and name[:1] != "_"}
        return self._visit_dict(public, path, item)

    def _visit_sequence(self, sequence: Any, path: Path, item: int) -> None:
        items = sequence if type(sequence) is list or type(sequence) is tuple else items_of(sequence, _MAX_VALUES)
        if not items:
            return
        is_record = not path and len(items) <= _MAX_POSITIONS and kind_of(sequence) == "tuple"
        if not is_record and (size := _size_of_numbers(items, self._limits)):
            most_bytes = 4 * size + _MAX_NAME  # The size supposes small numbers in few lists.
            if data := pack_unseen(items, min(most_bytes, _BYTES_WHEN_FULL)):
                self._add_python(data, path, item)
            else:
                self.cost += size
            return
        self.cost += _BYTES_FOR_AN_ITEM * min(len(items), _MAX_VALUES)
        if not is_record and _are_short_texts(items):
            self._add_python(pack(items), path, item)
        elif is_record or not self._are_alike(items):
            for position, value in enumerate(items[:_MAX_FIELDS]):
                self._visit(value, (*path, position), item)
        elif len(items) <= max(self._batch_size, _MAX_FIELDS):
            self._visit_like_items(items, path, item)

    def _visit_like_items(self, items: Any, path: Path, item: int) -> None:
        """Share half of the remaining budget among the items, so that long annotations do not crowd out the labels."""
        values_left = self.values_left
        share = values_left // (2 * len(items))
        if not share:
            return
        is_outermost = EACH not in path
        for position, value in enumerate(items):
            self.values_left = share
            self._visit(value, (*path, EACH), position if is_outermost else item)
            values_left -= share - max(self.values_left, 0)
        self.values_left = values_left

    def _are_alike(self, items: list[object] | tuple[object, ...]) -> bool:
        """Return True for a list with one item for each sample or object, and False for fields by position."""
        if len(items) > _MAX_POSITIONS or len(items) == self._batch_size:
            return type(items[0]) is type(items[-1]) and not _are_fields(items)
        return kind_of(items[0]) == "dict" and kind_of(items[-1]) == "dict"


def are_all(items: Iterable[object], cls: type) -> bool:
    """Return True if every item is of exactly this type. A set of their types would run a metaclass's code."""
    return all(map(operator.is_, map(type, items), itertools.repeat(cls)))


def _are_fields(items: Any) -> bool:
    """Return True for a list such as `[images, labels]`, which has as many items as a batch of two has samples."""
    if not 1 < len(items) <= _MAX_POSITIONS or kind_of(items[0]) != "tensor" or kind_of(items[-1]) != "tensor":
        return False
    return array_copies.differ_in_dtype(items[0], items[-1])


def _size_of_numbers(items: Any, limits: Limits) -> int:
    """Return about how many bytes a list of numbers takes, or a list of such lists.

    Return 0 for any other list, and for one that is too large to copy. A long one is judged by its two ends.
    """
    count = len(items)
    first = items[0]
    last = items[-1]
    if type(first) is list and type(last) is list and first and last:
        count = sum(map(len, items)) + count if count <= _MAX_VALUES and are_all(items, list) else count * len(first)
        first = first[0]
        last = last[-1]
    elif count <= _MAX_FIELDS and not are_all(items, int) and not all(kind_of(number) == "number" for number in items):
        return 0  # It may be a sample such as `[index, image, label]`, or a table's row.
    is_float = type(first) is float
    size = count * (8 if is_float else 4)
    are_numbers = kind_of(first) == "number" and kind_of(last) == "number"
    return size if are_numbers and size <= limits.most_bytes(1, is_float) else 0


def _are_short_texts(items: Any) -> bool:
    if type(items[0]) is not str or len(items) > _MAX_VALUES or not are_all(items, str):
        return False
    return max(map(len, items)) <= _MAX_TEXT and sum(map(len, items)) <= _MAX_BYTES_OF_NOTES // 8


def pack_samples(samples: Any) -> bytes:
    """Return notes on the samples that a collate function is about to get, or none if they would be too large."""
    if type(samples) is not list or len(samples) * _BYTES_FOR_A_VISIT > _MAX_BYTES_OF_NOTES:
        return b""
    if columns := _pack_columns(samples):
        return columns
    notes = []
    room = _MAX_BYTES_OF_NOTES
    for sample in samples:
        snapshot = Snapshot(sample, SAMPLE_LIMITS)
        notes.append(pack(snapshot.leaves))
        visits = _MAX_VALUES_OF_SAMPLE - snapshot.values_left
        room -= max(snapshot.cost, len(notes[-1])) + _BYTES_FOR_A_VISIT * visits
        if room < 0:
            return b""
    return pack(notes)


def _pack_columns(samples: list[Any]) -> bytes | None:
    """Pack dicts of numbers and lists of numbers, as tokenised text is, in one call for the whole batch.

    The samples are taken apart only after a finding.
    """
    if not 0 < len(samples) <= _MAX_VALUES or not are_all(samples, dict) or len(samples[0]) > _MAX_FIELDS:
        return None
    columns = {}
    for name, value in list(samples[0].items()):
        is_list_of_numbers = type(value) is list and value and _size_of_numbers(value, SAMPLE_LIMITS)
        if type(name) is not str or not (is_list_of_numbers or kind_of(value) == "number"):
            return None
        if name not in _SKIPPED_FIELDS:
            columns[name] = list(map(dict.get, samples, itertools.repeat(name)))
    return pack_unseen(columns, _MAX_BYTES_OF_NOTES) if columns else None


def unpack_samples(notes: bytes) -> list[list[Leaf]]:
    """Return the leaves of each sample in the notes."""
    contents = unpack(notes)
    if type(contents) is list:
        return list(map(unpack, contents))
    rows = zip(*contents.values(), strict=True)
    return [Snapshot(dict(zip(contents, row, strict=True)), SAMPLE_LIMITS).leaves for row in rows]
