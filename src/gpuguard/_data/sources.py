"""The file behind a sample, where its dataset keeps a list of them."""

import bisect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

_FILE = re.compile(r"[^\n\0]*\w\.[A-Za-z][A-Za-z0-9]{0,7}")
_LABEL = re.compile(r"label|mask|target|annot|seg|(?<![a-z])(gts?|anns?)(?![a-z])", re.IGNORECASE)
_INPUT = re.compile(r"image|img|input|frame|photo|rgb", re.IGNORECASE)
_ORDER = re.compile(r"_*(sample_)?(index|indexes|indices|idxs?|order)")

Row = Callable[[int], Any]  # from an index to all that is listed for it, in nested dicts and lists


def locator(dataset: Any) -> Callable[[int], str | None]:
    """A function from an index to the files that may hold its label. It reads no sample."""
    row: Row | None = None

    def locate(index: int) -> str | None:
        nonlocal row
        try:
            row = row or _rows(dataset)
            return ", ".join(_likeliest(list(_paths(row(index), "")))) or None
        except Exception:  # the user's attributes may be anything, and the index is worth showing alone
            return None

    return locate


def _rows(dataset: Any) -> Row:
    if isinstance(dataset, Subset):
        inner = _rows(dataset.dataset)
        return lambda index: inner(int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        members, starts = [_rows(each) for each in dataset.datasets], [0, *dataset.cumulative_sizes]

        def in_member(index: int) -> Any:
            number = bisect.bisect_right(starts, index := index % starts[-1]) - 1
            return members[number](index - starts[number])

        return in_member
    if _is(dataset, "datasets", "Dataset"):
        table = dataset.with_format("arrow")  # decodes no image, and runs no transform
        return lambda index: table[index].to_pylist()[0]
    if _is(dataset, "pandas", "DataFrame"):
        return lambda index: dataset.iloc[index].to_dict()
    if _is_list(dataset):
        return getattr(dataset, "iloc", dataset).__getitem__  # type: ignore[no-any-return]

    owners = *reversed(type(dataset).__mro__), dataset
    attributes = {name: each for owner in owners for name, each in getattr(owner, "__dict__", {}).items()}
    columns = {name: each for name, each in attributes.items() if _has_rows(each, len(dataset))}
    if any(_reorders(name, each) for name, each in columns.items()):  # then a sample's index may not be its file's
        columns = {}
    rows = {name: _rows(each) for name, each in columns.items()}
    return lambda index: {name: row(index) for name, row in rows.items()}


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_list(value: Any) -> bool:
    is_array = _is(value, "numpy", "ndarray") or _is(value, "torch", "Tensor") or _is(value, "pandas", "Series")
    return isinstance(value, list | tuple) or (is_array and value.ndim > 0)


def _has_rows(value: Any, size: int) -> bool:
    is_table = _is(value, "datasets", "Dataset") or _is(value, "pandas", "DataFrame")
    is_dataset = isinstance(value, Dataset) and isinstance(value, Sized)
    return (is_table or is_dataset or _is_list(value)) and len(value) == size


def _reorders(name: str, column: Any) -> bool:
    """Whether it holds the indices, shuffled or resampled."""
    if not _is_list(column) or getattr(column, "ndim", 1) != 1:
        return False
    numbers = column.tolist() if hasattr(column, "tolist") else list(column)
    in_order = list(range(len(numbers)))
    if numbers == in_order or not all(isinstance(each, Integral) for each in numbers):
        return False
    return bool(_ORDER.fullmatch(name)) or sorted(numbers) == in_order


def _paths(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Each path, with the names that lead to it."""
    if isinstance(value, os.PathLike):
        yield name, os.fsdecode(value)
    elif isinstance(value, str):
        if len(value) < 1024 and _FILE.fullmatch(value) and (" " not in value or os.path.exists(value)):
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
