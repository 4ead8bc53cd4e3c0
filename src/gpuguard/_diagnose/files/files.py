"""Names a sample's file and id, and a dataset's classes. None of the user's code is run.

A file is stated plainly only if the sample carries it or the dataset is of a known type. A path from a list on the
user's own class is a guess, and is shown as the lookup that it is: `dataset.paths[137] is labels/0137.txt`.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._datasets.bad_sample import BadSample
from ..._text import is_url, printable, without_secrets
from .coco import is_coco_ids, list_coco_image
from .filenames import ListedFile, find_paths, is_listed_as_label, likeliest_to_hold_label
from .introspect import (
    as_integer,
    attributes_of,
    count_rows,
    getitem_name,
    guess_length,
    is_a,
    is_hugging_face,
    is_pandas,
    known_length,
    read_row,
)
from .subscripts import Subscripts
from .wrappers import find_row, inner_datasets

_KNOWN_LIBRARIES = ("torchvision.", "timm.")
_ID_FIELDS = ("id", "uid", "uuid", "guid", "sample_id", "example_id", "image_id", "__key__")
_ORDER_WORD = re.compile(r"index|indices|(?<![a-z])(idxs?|inds|order|perm|permutation|map|mapping)(?![a-z])", re.I)
_CLASS_WORD = re.compile(r"label|target|class|categor|^_*ys?$", re.IGNORECASE)

_MAX_FILES = 4
_MAX_ID_LENGTH = 80
_MAX_NESTING = 4  # of the user's own wrappers around a dataset
_ROWS_TO_INSPECT = 256

# An attribute can be missing or hold anything, and a sample's index is still worth showing without its file.
_UNEXPECTED_LAYOUT = (AttributeError, LookupError, TypeError, ValueError)


class File(NamedTuple):
    """A sample's file. If several may hold the value, both fields list them with commas."""

    #: What a message shows, printable and bounded: the path if it is a fact, or the lookup if it is a guess.
    text: str
    #: The path as the dataset has it, for the public `source` fields. None unless it is a fact.
    path: str | None


def describe_dataset(dataset: object, length: int | None = None) -> str | None:
    """Return `ImageFolder (length 5000)`, or the class alone if the length is neither given nor known from its type."""
    if dataset is None:
        return None
    name = printable(type(dataset).__name__, _MAX_ID_LENGTH)
    length = known_length(dataset) if length is None else length
    return name if length is None else f"{name} (length {length})"


def has_unknown_order(dataset: object, method: str = "__getitems__") -> bool:
    """Return True if the dataset takes a batch's indices at once, and nothing shows that it keeps to their order.

    HDF5 and many databases want their indices sorted, and a dataset that leaves its samples so trains just as well.
    """
    if method not in attributes_of(dataset) or count_rows(dataset) is not None:
        return False
    if inner := inner_datasets(dataset):
        return any(has_unknown_order(member, method) for member in inner)
    if getitem_name(dataset) == "torch.utils.data.dataset.StackDataset":
        members = attributes_of(dataset)["datasets"]
        return any(
            has_unknown_order(member, method) for member in (members.values() if type(members) is dict else members)
        )
    return getitem_name(dataset) != "torch.utils.data.dataset.TensorDataset"


def find_file(dataset: object, index: object, *, every_file: bool = False, length: int | None = None) -> File | None:
    """Return the file that holds the label of `dataset[index]`, or None if the dataset does not tell.

    With `every_file`, return the input's file too. That suits a sample that failed to load or that holds a NaN.
    """
    return FileFinder(dataset).find(index, every_file=every_file)


def carried_file(texts: Mapping[str, str], *, every_file: bool = False) -> File | None:
    """Return the file that a sample names in its own string fields."""
    files = [ListedFile(path, expression, True) for path, expression in find_paths(dict(texts), "")]
    return _describe(files, every_file)


def file_in_sample(sample: object, *, every_file: bool = False) -> File | None:
    """Return the file that a sample names, anywhere in its small containers."""
    return _describe([ListedFile(path, expression, True) for path, expression in find_paths(sample, "")], every_file)


def add_carried_file(bad: BadSample, sample: object) -> BadSample:
    """Return the bad sample with the file that the sample itself names, if it names one."""
    files = [ListedFile(path, expression, True) for path, expression in find_paths(sample, "")]
    file = _describe(files, every_file=bad.error is not None)
    return bad if file is None else bad.with_file(file.path, file.text)


def carried_id(fields: Mapping[str, object]) -> str | None:
    """Return the printable value of a sample's `id` field, or of one with a similar name."""
    for name in _ID_FIELDS:
        value = fields.get(name)
        if type(value) in (str, int):
            return printable(str(value), _MAX_ID_LENGTH)
    return None


def row_id(dataset: object, index: object) -> str | None:
    """Return the printable `id` of a Hugging Face dataset's row, even if its format or transform hides that column."""
    with contextlib.suppress(*_UNEXPECTED_LAYOUT):
        row = find_row(dataset, index)
        if row is not None and is_hugging_face(row.dataset):
            return carried_id(read_row(row.dataset, range(count_rows(row.dataset) or 0)[row.position]))
    return None


def innermost_place(dataset: object, index: object) -> tuple[int, int] | None:
    """Return the id of the dataset that really reads `dataset[index]`, inside any wrappers, and the index there."""
    with contextlib.suppress(*_UNEXPECTED_LAYOUT):
        row = find_row(dataset, index)
        if row is not None and row.dataset is not None:
            return id(row.dataset), row.position
    return None


def is_derived(dataset: object) -> bool:
    """Return True for a Hugging Face dataset after `filter`, `shuffle`, `select` or `map`, also inside a wrapper.

    An index into such a dataset need not be the number of a row in the user's file.
    """
    if not is_hugging_face(dataset):
        return any(is_derived(inner) for inner in inner_datasets(dataset))
    attributes = attributes_of(dataset)
    table = attributes["_data"]
    # `map` writes its fingerprint into the new table, and `select` of a range slices the table.
    was_mapped = b'"fingerprint"' in (table.schema.metadata or {}).get(b"huggingface", b"")
    was_sliced = any(replay[0] == "slice" for replay in getattr(table, "replays", ()))
    starts_late = any(column.num_chunks and column.chunk(0).offset for column in table.columns)
    return attributes["_indices"] is not None or was_mapped or was_sliced or starts_late


def class_names(dataset: object) -> tuple[str, ...] | None:
    """Return the dataset's own `classes`, looking through wrappers. The names are not yet printable."""
    classes = attributes_of(dataset).get("classes")
    names = [read_row(classes, position) for position in range(count_rows(classes) or 0)]
    if names and all(issubclass(type(name), str) for name in names):
        return tuple(str.__str__(name) for name in names)
    answers = {class_names(inner) for inner in inner_datasets(dataset)}
    return answers.pop() if len(answers) == 1 else None


class _Column(NamedTuple):
    """An attribute of a dataset that has a row for each sample."""

    name: str
    rows: Any
    #: Whether `__getitem__` visibly subscripts it with the index.
    is_used: bool
    #: Whether it is a pandas table that `__getitem__` subscripts by label.
    is_by_label: bool


class FileFinder:
    """Finds the files of many samples, and inspects the dataset only once."""

    def __init__(self, dataset: object, length: int | None = None) -> None:
        self._dataset = dataset
        self._columns: dict[int, list[_Column]] = {}  # by the id of the dataset, or of one inside it

    def find(self, index: object, *, every_file: bool = False) -> File | None:
        """Return what `find_file` does."""
        with contextlib.suppress(*_UNEXPECTED_LAYOUT):
            return _describe(self._list_files(self._dataset, index, "dataset", _MAX_NESTING), every_file)
        return None

    def add_file(self, bad: BadSample) -> BadSample:
        """Return the bad sample with its file. If its fault is not in the label, any of its files may hold it."""
        file = self.find(bad.sample, every_file=bad.error is not None)
        return bad if file is None else bad.with_file(file.path, file.text)

    def _list_files(self, outer: object, index: object, expression: str, depth: int) -> list[ListedFile]:
        row = find_row(outer, index)
        if row is None or depth < 0:
            return []
        expression += row.route
        size = count_rows(row.dataset)
        if size is not None:
            if not -size <= row.position < size:
                return []
            position = row.position % size
            expression += f".iloc[{position}]" if is_pandas(row.dataset) else f"[{position}]"
            paths = find_paths(read_row(row.dataset, position), expression)
            return [ListedFile(path, lookup, True) for path, lookup in paths]

        if id(row.dataset) not in self._columns:
            self._columns[id(row.dataset)] = list(_find_columns(row.dataset))
        is_known_type = getitem_name(row.dataset).startswith(_KNOWN_LIBRARIES)
        used: list[ListedFile] = []
        unused: list[ListedFile] = []
        for column in self._columns[id(row.dataset)]:
            if column.is_used and is_coco_ids(row.dataset, column.name):
                used += list_coco_image(row.dataset, row.position, expression)
                continue
            position_in_column = _find_label(column.rows, row.position) if column.is_by_label else row.position
            for file in self._list_files(column.rows, position_in_column, f"{expression}.{column.name}", depth - 1):
                is_certain = file.is_certain and is_known_type and column.is_used
                (used if column.is_used else unused).append(file._replace(is_certain=is_certain))
        # An unused list may be stale. It still counts if it lists labels, which are often loaded in advance.
        return used + [file for file in unused if not used or is_listed_as_label(file)]


def _find_columns(dataset: object) -> Iterator[_Column]:
    """Yield the attributes whose row `i` probably belongs to `dataset[i]`."""
    subscripts = Subscripts(dataset)
    if subscripts.changes_index:
        return
    attributes = {name: value for name, value in attributes_of(dataset).items() if not name.startswith("__")}
    lengths = {
        name: guess_length(value)
        for name, value in attributes.items()
        if count_rows(value) is not None or is_a(value, "torch.utils.data", "Dataset")
    }
    size = guess_length(dataset) or max((lengths.get(name) or 0 for name in subscripts.direct), default=0)
    is_mapped = any(lengths.get(name) == size for name in subscripts.indirect - subscripts.direct)
    is_mapped = is_mapped or any(_holds_indices(name, value, size) for name, value in attributes.items())

    for name, length in lengths.items():
        rows = attributes[name]
        if name in subscripts.direct:
            yield _Column(name, rows, True, is_by_label=is_pandas(rows) and name not in subscripts.positional)
        elif length == size and not is_mapped and not _has_shuffled_labels(rows):
            yield _Column(name, rows, False, is_by_label=False)


def _find_label(table: Any, label: int) -> int | None:
    """Return the position of the one row of a pandas table that has this label."""
    (positions,) = (table.index == label).nonzero()
    return int(positions[0]) if len(positions) == 1 else None


def _has_shuffled_labels(table: Any) -> bool:
    """Return True for a pandas table on which `loc` and `iloc` both work, but give different rows."""
    if not is_pandas(table) or table.index.dtype.kind not in "iu":
        return False
    return not table.index.is_monotonic_increasing and bool(table.index.max() == len(table) - 1)


def _holds_indices(name: str, column: Any, size: int) -> bool:
    """Return True if an attribute looks like the dataset's indices, shuffled or resampled."""
    if type(column) is dict and len(column) == size:
        values = list(itertools.islice(column.values(), _ROWS_TO_INSPECT))
    elif size and count_rows(column) == size and as_integer(read_row(column, 0)) is not None:
        values = [read_row(column, position) for position in range(min(size, _ROWS_TO_INSPECT))]
    else:
        return False
    numbers = [number for number in map(as_integer, values) if number is not None]
    if len(numbers) < len(values) or numbers == list(range(len(numbers))) or _CLASS_WORD.search(name):
        return False
    # Even drawing with replacement leaves more than half of the indices distinct.
    is_spread = 2 * len(set(numbers)) > len(numbers) and min(numbers) >= 0 and size / 2 <= max(numbers) < size
    return is_spread or bool(_ORDER_WORD.search(name))


def _describe(files: list[ListedFile], every_file: bool) -> File | None:
    by_path: dict[str, ListedFile] = {}
    for file in files if every_file else likeliest_to_hold_label(files):
        by_path.setdefault(file.path, file)
    files = list(by_path.values())[:_MAX_FILES]
    if not files:
        return None
    texts = [
        printable(file.path) if file.is_certain else f"{printable(file.expression)} is {printable(file.path)}"
        for file in files
    ]
    is_fact = all(
        file.is_certain and not (is_url(file.path) and without_secrets(file.path) != file.path) for file in files
    )
    return File(", ".join(texts), ", ".join(file.path for file in files) if is_fact else None)
