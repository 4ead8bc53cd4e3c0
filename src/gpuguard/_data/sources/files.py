"""The file behind a sample, where its dataset keeps a list of them."""

import bisect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from ..lookups import looked_up, may_map_the_index

_FILE = re.compile(r"[^\n\0]*\w\.[A-Za-z][A-Za-z0-9]{0,7}")
_FORMAT = re.compile(
    r"[/\\]|\.(png|jpe?g|tiff?|bmp|gif|webp|exr|p[bgp]m|np[yz]|pth?|h5|hdf5|mat|pkl|bin|json|xml|txt|csv|wav|flac|ogg"
    r"|mp[34]|avi|nii|gz|dcm|ply|pcd|las)$",
    re.IGNORECASE,
)
_LISTS_FILES = re.compile(r"file|path", re.IGNORECASE)
_LABEL = re.compile(r"label|mask|target|annot|seg|(?<![a-z])(gts?|anns?)(?![a-z])", re.IGNORECASE)
_INPUT = re.compile(r"image|img|input|frame|photo|rgb", re.IGNORECASE)
_ORDER = re.compile(r"index|indices|(?<![a-z])(idxs?|inds|order|perm|permutation|map|mapping)(?![a-z])", re.IGNORECASE)
_CLASS = re.compile(r"label|target|class|categor|^_*ys?$", re.IGNORECASE)

Row = Callable[[int], Any]  # from an index to all that is listed for it, in nested dicts and lists


class Locator:
    """From an index to the files that may hold its label.

    A dataset may look up another row than the index. `reread`, for the child process, reads the sample to see which.
    """

    def __init__(self, dataset: Any, reread: bool = False) -> None:
        self._dataset, self._reread = dataset, reread
        self._row: Row | None = None
        #: Whether rereading might give other answers than those so far.
        self.in_doubt = False

    def __call__(self, index: int) -> str | None:
        try:
            self._row = self._row or self._rows(self._dataset)
            return ", ".join(_likeliest(list(_paths(self._row(index), "")))) or None
        except Exception:  # the user's attributes may be anything, and the index is worth showing alone
            return None

    def _rows(self, dataset: Any, by_position: bool = False) -> Row:
        """`by_position` says that whoever reads this table of pandas' uses `iloc`."""
        if isinstance(dataset, Subset):
            inner = self._rows(dataset.dataset)
            return lambda index: inner(int(dataset.indices[index]))
        if isinstance(dataset, ConcatDataset):
            members, starts = [self._rows(each) for each in dataset.datasets], [0, *dataset.cumulative_sizes]

            def in_member(index: int) -> Any:
                number = bisect.bisect_right(starts, index := index % starts[-1]) - 1
                return members[number](index - starts[number])

            return in_member
        if _is(dataset, "datasets", "Dataset"):
            table = dataset.with_format("arrow")  # decodes no image, and runs no transform
            return lambda index: table[index].to_pylist()[0]
        if hasattr(type(dataset), "iloc") and not by_position and _is_shuffled(dataset.index.tolist()):
            return lambda index: None  # `loc` and `iloc` would both work, and give different rows
        if _is(dataset, "pandas", "DataFrame"):
            return lambda index: dataset.iloc[index].to_dict()
        if _is_list(dataset):
            return getattr(dataset, "iloc", dataset).__getitem__  # type: ignore[no-any-return]
        return self._rows_of_attributes(dataset)

    def _rows_of_attributes(self, dataset: Any) -> Row:
        size = len(dataset)
        owners = *reversed(type(dataset).__mro__), dataset
        attributes = {name: each for owner in owners for name, each in getattr(owner, "__dict__", {}).items()}
        columns = {name: each for name, each in attributes.items() if _has_rows(each, size)}
        reorders = any(_reorders(name, each, size) for name, each in attributes.items())
        used = getattr(getattr(type(dataset).__getitem__, "__code__", None), "co_names", ())
        by_position = "iloc" in used and "loc" not in used and "at" not in used
        rows = {name: self._rows(each, by_position) for name, each in columns.items()}
        self.in_doubt |= may_map_the_index(attributes, columns)

        def listed(index: int) -> dict[str, list[Any]]:
            seen = looked_up(dataset, columns, index) if self._reread and columns else {}
            # A column that was not used goes with the others, if they agree on one row.
            numbers = set().union(*seen.values()) if seen else {index}
            agreed = numbers if len(numbers) == 1 and not reorders else set()
            return {name: [row(number) for number in sorted(seen.get(name, agreed))] for name, row in rows.items()}

        return listed


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_list(value: Any) -> bool:
    is_array = _is(value, "numpy", "ndarray") or _is(value, "torch", "Tensor") or _is(value, "pandas", "Series")
    return isinstance(value, list | tuple) or (is_array and value.ndim > 0)


def _has_rows(value: Any, size: int) -> bool:
    is_table = _is(value, "datasets", "Dataset") or _is(value, "pandas", "DataFrame")
    is_dataset = isinstance(value, Dataset) and isinstance(value, Sized)
    return (is_table or is_dataset or _is_list(value)) and len(value) == size


def _is_shuffled(numbers: list[Any]) -> bool:
    in_order = list(range(len(numbers)))
    return numbers != in_order and set(numbers) == set(in_order)


def _reorders(name: str, column: Any, size: int) -> bool:
    """Whether it holds the indices, shuffled or resampled."""
    column = list(column.values()) if type(column) is dict else column
    if not _is_list(column) or getattr(column, "ndim", 1) != 1 or len(column) != size:
        return False
    numbers = column.tolist() if hasattr(column, "tolist") else list(column)
    if not all(isinstance(each, Integral) for each in numbers) or numbers == list(range(size)):
        return False
    if _CLASS.search(name):
        return _is_shuffled(numbers)
    # Drawing with replacement leaves 63% of them.
    return bool(_ORDER.search(name)) or (2 * len(set(numbers)) > size > max(numbers) and min(numbers) >= 0)


def _reads_as_path(text: str, name: str) -> bool:
    """An address or a sentence may have a dot too."""
    return " " not in text and bool(_FORMAT.search(text) or _LISTS_FILES.search(name))


def _paths(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Each path, with the names that lead to it."""
    if isinstance(value, os.PathLike):
        yield name, os.fsdecode(value)
    elif isinstance(value, str):
        if len(value) < 1024 and _FILE.fullmatch(value) and (_reads_as_path(value, name) or os.path.exists(value)):
            yield name, str(value)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _paths(each, f"{name} {key}")
    elif isinstance(value, list | tuple) and len(value) <= 8:  # a longer one is data, such as a text's words
        for each in value:
            yield from _paths(each, name)


def _likeliest(found: list[tuple[str, str]]) -> list[str]:
    """Those that are listed as labels, if any are, and of these the ones that are not plainly the input."""
    found = [(name, path) for name, path in found if _LABEL.search(name)] or found
    words = {path: " ".join([name, *re.split(r"[/\\]", path)[-2:]]) for name, path in found}
    return [path for path, text in words.items() if _LABEL.search(text) or not _INPUT.search(text)] or list(words)
