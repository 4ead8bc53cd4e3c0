"""Names a sample's file and id, and a dataset's classes. None of the user's code is run.

A file is stated plainly only if the sample carries it or the dataset is of a known type. A path from a list on the
user's own class is a guess, and is shown as the lookup that it is: `dataset.paths[137] is labels/0137.txt`.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._signals import ignoring
from ..._text import is_url, printable, without_secrets
from .filenames import Found, likeliest_to_hold_label, paths_in_row, strings_in
from .introspect import (
    as_integer,
    attributes_of,
    count_rows,
    getitem_name,
    is_a,
    is_exactly,
    is_pandas,
    known_length,
    read_row,
)
from .wrappers import find_row, inner_datasets, is_skip_bad

#: By the module of the class that reads the samples, the attributes in which it looks up their files.
_LISTS_OF_FILES = {
    "timm.data.readers.reader_image_folder": ("samples",),
    **{
        f"torchvision.datasets.{module}": attributes
        for modules, attributes in [
            ("folder", ("samples",)),
            ("cityscapes kitti voc", ("images", "targets")),
            ("sbd", ("images", "masks")),
            ("oxford_iiit_pet", ("_images", "_segs")),
            ("clevr dtd fgvc_aircraft flowers102 food101 sun397", ("_image_files",)),
            ("gtsrb imagenette rendered_sst2 stanford_cars", ("_samples",)),
            ("places365", ("imgs",)),
        ]
        for module in modules.split()
    },
}
_COCO = "torchvision.datasets.coco"
_ID_FIELDS = ("id", "uid", "uuid", "guid", "sample_id", "example_id", "image_id", "__key__")
_ORDER_WORD = re.compile(r"index|indices|(?<![a-z])(idxs?|inds|order|perm|permutation)(?![a-z])", re.IGNORECASE)

_MAX_FILES = 4
_MAX_ID_LENGTH = 80
_MAX_SPACES_IN_ID = 2
_MAX_NESTING = 4  # of the user's own wrappers around a dataset

# An attribute can be missing or hold anything, and a sample's index is still worth showing without its file.
UNEXPECTED_LAYOUT = (AttributeError, LookupError, TypeError, ValueError)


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
    return getitem_name(dataset) != "torch.utils.data.dataset.TensorDataset"


def find_file(dataset: object, index: object, *, every_file: bool = False, length: int | None = None) -> File | None:
    """Return the file that holds the label of `dataset[index]`, or None if the dataset does not tell.

    With `every_file`, return the input's file too. That suits a sample that failed to load or that holds a NaN. The
    dataset's `length` rules out the lists that do not go with its samples.
    """
    with ignoring(*UNEXPECTED_LAYOUT):
        files, is_certain = _list_files(dataset, index, length)
        return _describe(files, is_certain, every_file)
    return None


def file_in_sample(sample: object, others: Iterable[object] = (), *, every_file: bool = False) -> File | None:
    """Return the file that a sample names, anywhere in its small containers. `others` are samples like it."""
    return _describe(list(paths_in_row(sample, others)), True, every_file)


def carried_id(fields: Mapping[str, object]) -> str | None:
    """Return the printable value of a sample's `id` field, or of one with a similar name."""
    for name in _ID_FIELDS:
        value = fields.get(name, fields.get(f"1.{name}"))  # A detection sample is `(image, target)`.
        # A sentence is the sample's text, whatever its field is called.
        if type(value) is int or (type(value) is str and value.count(" ") <= _MAX_SPACES_IN_ID):
            return printable(str(value), _MAX_ID_LENGTH)
    return None


def class_names(dataset: object) -> tuple[str, ...] | None:
    """Return the dataset's own `classes`, looking through wrappers. The names are not yet printable."""
    classes = attributes_of(dataset).get("classes")
    names = [read_row(classes, position) for position in range(count_rows(classes) or 0)]
    if names and all(issubclass(type(name), str) for name in names):
        return tuple(str.__str__(name) for name in names)
    answers = {class_names(inner) for inner in inner_datasets(dataset)}
    return answers.pop() if len(answers) == 1 else None


def _list_files(outer: object, index: object, length: int | None) -> tuple[list[Found], bool]:
    """Return the paths that a dataset lists for a sample, and whether the sample is known to come from them."""
    row = find_row(outer, index)
    if row is None:
        return [], False
    dataset, position, expression = row.dataset, row.position, f"dataset{row.route}"
    if count_rows(dataset) is not None:
        return _files_in_row(dataset, position, expression), True
    if is_a(dataset, _COCO, "CocoDetection") and "coco" in attributes_of(dataset):
        return _coco_image(dataset, position, expression)
    files: list[Found] = []
    if names := _LISTS_OF_FILES.get(getitem_name(dataset).rpartition(".")[0]):
        if "_segs" in names and "segmentation" not in attributes_of(dataset)["_target_types"]:
            names = names[:1]  # Oxford's pets list their masks even where they never read them.
        for name in names:
            rows = attributes_of(dataset).get(name)
            files += strings_in(read_row(rows, position), f"{expression}.{name}") if count_rows(rows) else ()
        return files, True
    for name, rows in _find_columns(dataset, length if dataset is outer else None).items():
        files += _files_in_row(rows, position, f"{expression}.{name}", name)
    return files, False


def _files_in_row(rows: Any, position: int, expression: str, name: str = "") -> list[Found]:
    size = count_rows(rows) or 0
    if not -size <= position < size:
        return []
    position %= size
    expression += f".iloc[{position}]" if is_pandas(rows) else f"[{position}]"
    others = (read_row(rows, other) for other in (position - 1, position + 1) if 0 <= other < size)
    return list(paths_in_row(read_row(rows, position), others, expression, name))


def _coco_image(dataset: object, position: int, expression: str) -> tuple[list[Found], bool]:
    """A COCO dataset lists ids, and keeps the names of its images in pycocotools' index."""
    attributes = attributes_of(dataset)
    row = read_row(attributes["ids"], position)
    image_id = row if type(row) is str else as_integer(row)
    # dict's own methods run no code of a subclass, and `get` adds no key to a defaultdict.
    image: Any = dict.get(attributes_of(attributes["coco"])["imgs"], image_id)
    name = str.__str__(dict.__getitem__(image, "file_name"))
    root = attributes["root"]
    has_plain_root = type(root) is str or is_exactly(root, "pathlib", "PosixPath", "WindowsPath")
    # A subclass may open any file, also by overriding `_load_image`.
    is_certain = has_plain_root and is_exactly(dataset, _COCO, "CocoDetection", "CocoCaptions")
    lookup = f"{expression}.coco.imgs[{image_id!r}]['file_name']"
    return [Found(os.path.join(root, name) if is_certain else name, lookup)], is_certain


def _find_columns(dataset: object, length: int | None) -> dict[str, Any]:
    """Return the lists and tables whose row `i` may belong to `dataset[i]`.

    Where the dataset's length is not known, it is taken to be that of the longest of them.
    """
    columns = {name: rows for name, rows in attributes_of(dataset).items() if name[:2] != "__" and count_rows(rows)}
    if any(map(_ORDER_WORD.search, columns)):  # It probably maps each index to another row.
        return {}
    length = length or known_length(dataset) or max((count_rows(rows) or 0 for rows in columns.values()), default=0)
    return {name: rows for name, rows in columns.items() if count_rows(rows) == length}


def _describe(files: list[Found], is_certain: bool, every_file: bool) -> File | None:
    by_path: dict[str, str] = {}
    for file in files if every_file else likeliest_to_hold_label(files):
        by_path.setdefault(file.text, "" if is_certain else f"{printable(file.expression)} is ")
    paths = list(by_path)[:_MAX_FILES]
    if not paths:
        return None
    # A URL without its password or its query may lead to another file.
    is_fact = is_certain and not any(is_url(path) and without_secrets(path) != path for path in paths)
    return File(", ".join(by_path[path] + printable(path) for path in paths), ", ".join(paths) if is_fact else None)
