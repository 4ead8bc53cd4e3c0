"""What the wrappers that check each sample as it is read have in common: they stand for the dataset inside."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset

from .._diagnose.files.introspect import count_rows, is_a
from .account import Account, Tally
from .limits import SkipRules

# `concatenate_datasets` and `interleave_datasets` build a new, unprotected dataset from these attributes.
_ROWS_OF_HUGGING_FACE = ("_data", "_indices", "_ex_iterable")
_BATCHING_METHODS = ("batch", "batched")

#: It returns the wrapper that suits a dataset.
Wrap = Callable[[Any, SkipRules], Any]


class SkipBad:
    """A proxy for the dataset.

    wrapt's would forward every special method too. A stream would then seem to have `__len__`, and `__iter__` or
    `__array__` would give the samples unchecked.
    """

    _dataset: Any
    _rules: SkipRules
    _wrap: Wrap
    _tally: Tally

    def __init__(self, dataset: Any, rules: SkipRules, wrap: Wrap, tally: Tally | None = None) -> None:
        vars(self).update(_dataset=dataset, _rules=rules, _wrap=wrap, _tally=tally or Tally(), _account=None)
        vars(self).update(state_methods(dataset))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _ROWS_OF_HUGGING_FACE and is_hugging_face_type(self._dataset):
            raise AttributeError(
                f"skip_bad does not pass on {name!r}, since its rows would go unchecked. "
                "Do this to the dataset first, and call skip_bad on the result."
            )
        value = getattr(self._dataset, name)
        if inspect.ismethod(value):
            is_dataset_method = value.__self__ is self._dataset or is_hugging_face_type(value.__self__)
        else:
            # A second `skip_bad` inside this one hands out its dataset's methods as partials.
            is_dataset_method = isinstance(self._dataset, SkipBad) and isinstance(value, functools.partial)
        if is_dataset_method and name in _BATCHING_METHODS:
            raise AttributeError(
                f"skip_bad does not pass on {name!r}, since one bad sample would cost its whole batch. "
                "Let the DataLoader make the batches."
            )
        return functools.partial(self._call_method, value) if is_dataset_method else value

    def __setattr__(self, name: str, value: object) -> None:
        # timm, for one, sets `dataset.transform` when it makes a loader.
        setattr(self._dataset, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a Hugging Face dataset if one is inside, since TRL's trainers take nothing else."""
        return self._dataset.__class__ if is_hugging_face_type(self._dataset) else type(self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._dataset, self._rules, self._wrap, self._tally)

    def __copy__(self) -> Any:
        # Setting `transform` on a copy must not change the original.
        return self._wrap(copy.copy(self._dataset), self._rules)

    def __repr__(self) -> str:
        return f"skip_bad({self._dataset!r})"

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the dataset, and protect the datasets that it returns, as `map` and `filter` do."""
        return self._protect(method(*args, **kwargs))

    def _protect(self, result: Any) -> Any:
        if result is self._dataset:
            return self
        if isinstance(result, Dataset) or is_hugging_face_type(result) or self._is_same_kind(result):
            return self._wrap(result, self._rules)
        if type(result) in (tuple, list) and result and isinstance(result[0], Dataset):
            return type(result)(map(self._protect, result))
        if is_a(result, "datasets", "DatasetDict"):
            return type(result)({split: self._protect(dataset) for split, dataset in result.items()})
        return result

    def _is_same_kind(self, result: object) -> bool:
        return type(result) is type(self._dataset) and count_rows(result) is None

    def _own_account(self, *, is_stream: bool) -> Account:
        """Return this process's account. A forked worker does not go on with its parent's."""
        account: Account | None = vars(self)["_account"]
        if account is None or account.pid != os.getpid():
            account = vars(self)["_account"] = Account(self._dataset, self._rules, self._tally, is_stream=is_stream)
        return account


def state_methods(owner: object) -> dict[str, Any]:
    """Return the methods by which StatefulDataLoader saves and resumes a dataset or an iterator, if it has them.

    A wrapper must hold them as its own attributes, since from Python 3.12 on a protocol does not ask `__getattr__`.
    """
    methods = {name: getattr(owner, name, None) for name in ("state_dict", "load_state_dict")}
    return methods if all(map(callable, methods.values())) else {}


def is_hugging_face_type(dataset: object) -> bool:
    if issubclass(type(dataset), SkipBad):
        return dataset.__class__ is not type(dataset)
    return is_a(dataset, "datasets", "Dataset") or is_a(dataset, "datasets", "IterableDataset")
