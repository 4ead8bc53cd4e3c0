"""What `skip_bad(training=False)` makes of a dataset with an index: its good samples, each once."""

import copy
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from typing import Any

from torch.utils.data import ChainDataset, Dataset, StackDataset, Subset

from .._diagnose.files.files import describe_dataset
from .._diagnose.files.introspect import is_hugging_face
from .._diagnose.files.wrappers import inner_datasets, is_skip_bad
from .audit import Audit
from .bad_sample import BadSample
from .limits import SkipRules, advise, report_skip, stop_error
from .report import conclude_audit, format_samples
from .skipping import state_methods

_LISTS_OF_CLASSES = ("classes", "class_to_idx")
_MOST_COLUMNS = 64


def refuse_repeats(dataset: Any) -> None:
    if is_skip_bad(dataset) and dataset._rules.training:
        raise ValueError(
            "This dataset already comes from skip_bad(training=True), which repeats samples, so an evaluation on it "
            "cannot be exact. Split the original dataset first, and then call skip_bad on each part."
        )
    members = dataset.datasets if isinstance(dataset, ChainDataset | StackDataset) else inner_datasets(dataset)
    if isinstance(members, Sized):  # A ChainDataset may hold a generator, which this would use up.
        for member in members.values() if isinstance(members, dict) else members:
            refuse_repeats(member)


def keep_good(dataset: Any, report: Audit, rules: SkipRules) -> Any:
    """Return the dataset without the bad samples that its audit has found, or raise if they are too many."""
    by_index = {bad.sample: bad for bad in itertools.chain([] if rules.allow_nan else report.non_finite, report.bad)}
    skipped = [by_index[index] for index in sorted(by_index)]
    size = len(dataset)
    name = describe_dataset(dataset, size)
    counts = Counter(map(rules.kind_of, skipped))
    headline = rules.reason_to_stop(counts, run=_longest_run(skipped), size=size)
    if skipped and len(skipped) == size:
        headline = headline or "skip_bad found no good sample"
    if headline is not None:
        lines = format_samples(skipped, "which gpuguard.audit lists")
        raise stop_error(headline, lines, advise(counts, conclude_audit(report)), dataset=name, key=None)
    for bad in skipped:
        report_skip(None, str(bad), bad, name, rules)

    indices = [index for index in range(size) if index not in by_index]
    # Checking two fields takes two calls, and `indices` must still lead to the user's own files.
    if isinstance(dataset, GoodSamples):
        return GoodSamples(dataset.dataset, [dataset.indices[index] for index in indices])
    if not is_hugging_face(dataset):
        return GoodSamples(dataset, indices)
    # Trainer and TRL need the real class, whose own `select` keeps every column in step.
    selected = dataset.select(indices, keep_in_memory=True) if skipped else copy.copy(dataset)
    selected.indices = [dataset.indices[index] for index in indices] if hasattr(dataset, "indices") else indices
    return selected


def _longest_run(samples: list[BadSample]) -> int:
    runs = itertools.groupby(bad.sample - number for number, bad in enumerate(samples))
    return max((len(list(run)) for _, run in runs), default=0)


class GoodSamples(Subset[Any]):
    """A Subset that also passes on the dataset's attributes, unless they are out of step with its own indices."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        vars(self).update(dataset=dataset, indices=indices, **state_methods(dataset))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.dataset, name)
        if len(self.indices) == len(self.dataset) or name in _LISTS_OF_CLASSES:  # type: ignore[arg-type]
            return value
        if inspect.ismethod(value):
            return functools.partial(self._call_method, name, value)
        if self._covers_all_samples(value):
            raise _out_of_step(name)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("dataset", "indices"):
            vars(self)[name] = value
        else:
            setattr(self.dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return GoodSamples, (self.dataset, self.indices)

    def __copy__(self) -> "GoodSamples":
        # Setting `transform` on a copy must not change the original.
        return GoodSamples(copy.copy(self.dataset), self.indices)

    def _call_method(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if result is self.dataset:
            return self
        may_take_index = result is not None and any(hasattr(value, "__index__") for value in (*args, *kwargs.values()))
        if may_take_index or self._covers_all_samples(result):
            raise _out_of_step(name)
        return result

    def _covers_all_samples(self, value: Any, *, may_hold_columns: bool = True) -> bool:
        """Return True for a dataset, the old length, anything of that length, and a few such columns together."""
        size = len(self.dataset)  # type: ignore[arg-type]
        if isinstance(value, Dataset) or (type(value) is int and value == size):
            return True
        if not isinstance(value, Sized) or isinstance(value, str | type) or getattr(value, "ndim", 1) == 0:
            return False
        if may_hold_columns and isinstance(value, tuple | list | dict) and len(value) <= _MOST_COLUMNS:
            columns = value.values() if isinstance(value, dict) else value
            if any(self._covers_all_samples(column, may_hold_columns=False) for column in columns):
                return True
        return len(value) == size


def _out_of_step(name: str) -> AttributeError:
    return AttributeError(
        f"skip_bad(training=False) does not pass on {name!r}, which would be out of step with the samples that are "
        f"left. Use .dataset.{name}, where sample i has the index .indices[i]."
    )
