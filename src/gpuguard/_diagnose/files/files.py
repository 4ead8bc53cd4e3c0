"""Names a sample's file and id, and a dataset's classes. None of the user's code is run.

A file is stated plainly only if the sample carries it or the dataset is of a known type. A path from a list on the
user's own class is a guess, and is shown as the lookup that it is: `dataset.paths[137] is labels/0137.txt`.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..._text import is_url, printable, without_secrets
from .filenames import ListedFile, Naming, likeliest_to_hold_label, paths_in_row
from .introspect import (
    as_integer,
    attributes_of,
    count_rows,
    getitem_name,
    is_a,
    is_exactly,
    is_hugging_face,
    is_pandas,
    known_length,
    read_row,
)
from .wrappers import find_row, inner_datasets, is_skip_bad

#: By the module of the class that reads the samples, the attributes in which it looks up their files.
_LISTS_OF_FILES = {
    f"{package}.{module}": attributes.split()
    for package, modules, attributes in [
        ("torchvision.datasets", "folder", "samples"),
        ("torchvision.datasets", "cityscapes kitti voc", "images targets"),
        ("torchvision.datasets", "sbd", "images masks"),
        ("torchvision.datasets", "oxford_iiit_pet", "_images _segs"),
        ("torchvision.datasets", "clevr dtd fgvc_aircraft flowers102 food101 sun397", "_image_files"),
        ("torchvision.datasets", "gtsrb imagenette rendered_sst2 stanford_cars", "_samples"),
        ("torchvision.datasets", "_optical_flow", "_image_list _flow_list"),
        ("torchvision.datasets", "_stereo_matching", "_images _disparities"),
        ("torchvision.datasets", "celeba", "filename"),
        ("torchvision.datasets", "lfw", "data"),
        ("torchvision.datasets", "places365", "imgs"),
        ("torchvision.datasets", "sbu", "photos"),
        ("torchvision.datasets", "widerface", "img_info"),
        ("timm.data.readers", "reader_image_folder reader_image_tar reader_image_in_tar", "samples"),
    ]
    for module in modules.split()
}
_COCO = "torchvision.datasets.coco"
_ID_FIELDS = ("id", "uid", "uuid", "guid", "sample_id", "example_id", "image_id", "__key__")
_ORDER_WORD = re.compile(r"index|indices|(?<![a-z])(idxs?|inds|order|perm|permutation)(?![a-z])", re.IGNORECASE)

_MAX_FILES = 4
_MAX_ID_LENGTH = 80
_MAX_SPACES_IN_ID = 2
_MAX_NESTING = 4  # of the user's own wrappers around a dataset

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
    if is_skip_bad(dataset):  # A skipped sample and any other finding in the same dataset read the same.
        (inner,) = inner_datasets(dataset)
        return describe_dataset(inner, length)
    name = printable(type(dataset).__name__, _MAX_ID_LENGTH)
    length = known_length(dataset) if length is None else length
    return name if length is None else f"{name} (length {length})"


def has_unknown_order(dataset: object, method: str = "__getitems__", depth: int = _MAX_NESTING) -> bool:
    """Return True if the dataset takes a batch's indices at once, and nothing shows that it keeps to their order.

    HDF5 and many databases want their indices sorted, and a dataset that leaves its samples so trains just as well.
    """
    attributes = attributes_of(dataset)
    if method not in attributes and "__getattr__" in attributes and depth:  # It may pass on an inner dataset's method.
        return any(has_unknown_order(value, method, depth - 1) for value in attributes.values())
    if attributes.get(method) is None or count_rows(dataset) is not None:
        return False
    if inner := inner_datasets(dataset):
        return any(has_unknown_order(member, method) for member in inner)
    if getitem_name(dataset) == "torch.utils.data.dataset.StackDataset":
        members = attributes["datasets"]
        return any(
            has_unknown_order(member, method) for member in (members.values() if type(members) is dict else members)
        )
    return getitem_name(dataset) != "torch.utils.data.dataset.TensorDataset"


def find_file(dataset: object, index: object, *, every_file: bool = False, length: int | None = None) -> File | None:
    """Return the file that holds the label of `dataset[index]`, or None if the dataset does not tell.

    With `every_file`, return the input's file too. That suits a sample that failed to load or that holds a NaN. The
    dataset's `length` rules out the lists that do not go with its samples.
    """
    return FileFinder(dataset, length).find(index, every_file=every_file)


def file_in_sample(sample: object, others: Iterable[object] = (), *, every_file: bool = False) -> File | None:
    """Return the file that a sample names, anywhere in its small containers. `others` are samples like it."""
    paths = paths_in_row(sample, others, "", Naming())
    return _describe([ListedFile(*found, is_certain=True) for found in paths], every_file)


def carried_id(fields: Mapping[str, object]) -> str | None:
    """Return the printable value of a sample's `id` field, or of one with a similar name."""
    for name in _ID_FIELDS:
        value = fields.get(name)
        # A sentence is the sample's text, whatever its field is called.
        if type(value) is int or (type(value) is str and value.count(" ") <= _MAX_SPACES_IN_ID):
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


class FileFinder:
    """Finds the files of many samples, and inspects the dataset only once."""

    def __init__(self, dataset: object, length: int | None = None) -> None:
        self._dataset = dataset
        self._length = length
        self._columns: dict[int, dict[str, Any]] = {}  # by the id of the dataset, or of one inside it

    def find(self, index: object, *, every_file: bool = False) -> File | None:
        """Return what `find_file` does."""
        with contextlib.suppress(*_UNEXPECTED_LAYOUT):
            files = self._list_files(self._dataset, self._length, index, "dataset", _MAX_NESTING)
            return _describe(list(files), every_file)
        return None

    def _list_files(
        self, outer: object, length: int | None, index: object, expression: str, depth: int
    ) -> Iterator[ListedFile]:
        row = find_row(outer, index)
        if row is None or depth < 0:
            return
        dataset, position = row.dataset, row.position
        expression += row.route
        module = getitem_name(dataset).rpartition(".")[0]
        if count_rows(dataset) is not None:
            yield from _files_in_row(dataset, position, expression, Naming(), is_certain=True)
        elif module in _LISTS_OF_FILES:
            for name in _LISTS_OF_FILES[module]:
                rows = attributes_of(dataset).get(name)
                yield from _files_in_row(
                    rows, position, f"{expression}.{name}", Naming(holds_files=True), is_certain=True
                )
        elif is_a(dataset, _COCO, "CocoDetection") and "coco" in attributes_of(dataset):
            yield from _coco_image(dataset, position, expression)
        else:
            length = length if dataset is outer else None
            if id(dataset) not in self._columns:
                self._columns[id(dataset)] = _find_columns(dataset, length)
            for name, rows in self._columns[id(dataset)].items():
                lookup = f"{expression}.{name}"
                if count_rows(rows) is None:
                    files = self._list_files(rows, length, position, lookup, depth - 1)
                    yield from (file._replace(is_certain=False) for file in files)
                else:
                    yield from _files_in_row(rows, position, lookup, Naming(name), is_certain=False)


def _files_in_row(rows: Any, position: int, expression: str, naming: Naming, *, is_certain: bool) -> list[ListedFile]:
    size = count_rows(rows) or 0
    if not -size <= position < size:
        return []
    position %= size
    expression += f".iloc[{position}]" if is_pandas(rows) else f"[{position}]"
    others = (read_row(rows, other) for other in (position - 1, position + 1) if 0 <= other < size)
    paths = paths_in_row(read_row(rows, position), others, expression, naming)
    return [ListedFile(*found, is_certain) for found in paths]


def _coco_image(dataset: object, position: int, expression: str) -> Iterator[ListedFile]:
    """A COCO dataset lists ids, and keeps the names of its images in pycocotools' index."""
    attributes = attributes_of(dataset)
    row = read_row(attributes["ids"], position)
    image_id = row if type(row) is str else as_integer(row)
    # dict's own `get` runs no code of a subclass, and adds no key to a defaultdict.
    image: dict[str, Any] = dict.get(attributes_of(attributes["coco"])["imgs"], image_id, {})
    name = str.__str__(image["file_name"] if type(image) is dict else "")
    root = attributes["root"]
    has_plain_root = type(root) is str or is_exactly(root, "pathlib", "PosixPath", "WindowsPath")
    # A subclass may open any file, also by overriding `_load_image`.
    is_certain = has_plain_root and is_exactly(dataset, _COCO, "CocoDetection", "CocoCaptions")
    lookup = f"{expression}.coco.imgs[{image_id!r}]['file_name']"
    if name:
        yield ListedFile(os.path.join(root, name) if is_certain else name, lookup, is_certain)


def _find_columns(dataset: object, length: int | None) -> dict[str, Any]:
    """Return the lists, tables and inner datasets whose row `i` may belong to `dataset[i]`.

    Where the dataset's length is not known, it is taken to be that of the longest of them.
    """
    attributes = {name: value for name, value in attributes_of(dataset).items() if not name.startswith("__")}
    lengths = {
        name: known_length(value)
        for name, value in attributes.items()
        if count_rows(value) is not None or is_a(value, "torch.utils.data", "Dataset")
    }
    if any(_ORDER_WORD.search(name) for name in lengths):  # It probably maps each index to another row.
        return {}
    length = length or known_length(dataset) or max(filter(None, lengths.values()), default=None)
    fitting = (name for name, own in lengths.items() if own in (length, None))
    return {name: attributes[name] for name in fitting if not _has_shuffled_labels(attributes[name])}


def _has_shuffled_labels(table: Any) -> bool:
    """Return True for a pandas table on which `loc` and `iloc` both work, but give different rows."""
    if not is_pandas(table) or table.index.dtype.kind not in "iu":
        return False
    return not table.index.is_monotonic_increasing and bool(table.index.max() == len(table) - 1)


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
    # A URL without its password or its query may lead to another file.
    is_shortened = any(is_url(path) and without_secrets(path) != path for path in by_path)
    is_fact = all(file.is_certain for file in files) and not is_shortened
    return File(", ".join(texts), ", ".join(file.path for file in files) if is_fact else None)
