"""Which rows of its own lists, arrays and tables a dataset looks up for a sample."""

import contextlib
import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any


class _Noting:
    """Stands in for a list, an array or a table, and notes the rows that are asked for."""

    def __init__(self, column: Any, size: int, rows: set[int]) -> None:
        self._column, self._size, self._rows = column, size, rows

    def __getitem__(self, key: Any) -> Any:
        with contextlib.suppress(TypeError):  # a slice, or a column's name
            self._rows.add(operator.index(key[0] if isinstance(key, tuple) else key) % self._size)
        return self._column[key]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._column, name)
        return _Noting(value, self._size, self._rows) if name == "iloc" else value

    def __iter__(self) -> Iterator[Any]:
        yield from self._column

    def __len__(self) -> int:
        return self._size


def may_map_the_index(attributes: dict[str, Any], columns: dict[str, Any]) -> bool:
    """False if only `__getitem__` uses the columns, and always by the index as it was given. It runs no code."""
    methods = {name: each.__code__ for name, each in attributes.items() if inspect.isfunction(each)}
    names = {*columns, "__getitem__"}  # a parent's may use them
    users = {name for name, code in methods.items() if names.intersection(code.co_names)} - {"__init__", "__len__"}
    if users != {"__getitem__"}:
        return bool(users)
    try:
        source, (this, index, *_) = inspect.getsource(methods["__getitem__"]), methods["__getitem__"].co_varnames
    except (OSError, ValueError):  # typed at a prompt, or it takes *args
        return True
    other_key = rf"\.({'|'.join(map(re.escape, columns))})\b(?!(\.iloc)?\[{index}[],])"
    return bool(re.search(rf"{other_key}|\b{index} *[-+*/%^:]*=(?!=)|\b{this}\[|\.__getitem__", source))


def looked_up(dataset: Any, columns: dict[str, Any], index: int) -> dict[str, set[int]]:
    """By the name of each column that is used. This runs the dataset's code, so it belongs in the child process."""
    first, second = (_in_one_read(dataset, columns, index) for _ in range(2))  # to leave out rows drawn at random
    return {name: rows & second.get(name, rows) for name, rows in first.items()}


def _in_one_read(dataset: Any, columns: dict[str, Any], index: int) -> dict[str, set[int]]:
    rows: dict[str, set[int]] = {name: set() for name in columns}
    attributes = getattr(dataset, "__dict__", {})
    attributes.update({name: _Noting(each, len(each), rows[name]) for name, each in columns.items()})
    with contextlib.suppress(Exception):  # an unreadable sample has a file too
        dataset[index]
    attributes.update(columns)
    return {name: each for name, each in rows.items() if each}
