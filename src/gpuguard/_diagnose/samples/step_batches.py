"""Finds the batch that a loss was computed from, and names the samples in its bad rows."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ..._findings.sample import Sample
from ..._record.sampler_indices import list_indices
from ..nan.batch_rows import Rows
from .matching import find_batch
from .reordering import is_reordered
from .samples_with_nan import only_sample_with_nan

if TYPE_CHECKING:
    from ..._record.recorder import Recorder
    from .batch import Batch

_STEPS_REMEMBERED = 512
_MOST_NAMED = 5
_LONGEST_ACCUMULATION = 64


class StepBatches:
    """Notes how far the loaders had got at each step."""

    def __init__(self, recorder: Callable[[], "Recorder | None"]) -> None:
        self._recorder = recorder
        #: How many losses there have been.
        self.step = 0
        #: The number of the newest batch at each step, and 0 for the start.
        self._newest_batches: deque[int] = deque([0], maxlen=_STEPS_REMEMBERED)

    def count_step(self) -> int:
        """Count one more loss, and return its step."""
        recorder = self._recorder()
        self._newest_batches.append(recorder.newest_number if recorder else 0)
        self.step += 1
        return self.step

    def at_next_step(self) -> "StepBatches":
        """Return a copy in which the forward pass that is running has been counted."""
        ahead = StepBatches(self._recorder)
        ahead.step = self.step
        ahead._newest_batches = self._newest_batches.copy()
        ahead.count_step()
        return ahead

    def find_sample(
        self, data: Sequence[Tensor], rows_of: Callable[[int], Rows | None], nan_came_with_data: bool
    ) -> Sample | None:
        """Name the bad samples of the current step, or else its batch.

        Args:
            data: CPU copies of tensors that the graph took from outside.
            rows_of: Returns the bad rows, given the batch's size.
            nan_came_with_data: Whether the graph got the NaN from outside, so that a sample may hold it.
        """
        recorder = self._recorder()
        if recorder is None:
            return None
        candidates = self._by_timing(self.step)
        # Many batches have the same labels if the data is sorted, but perhaps only one of the last few.
        batch = recorder.find_batch(data) or find_batch(data, candidates[::-1]) or _find_shifted(data, candidates)
        rows = None if batch is None else _rows_as_delivered(batch, data, rows_of)
        if rows is None and nan_came_with_data:
            holder = only_sample_with_nan([batch] if batch else candidates, recorder.batches())
            if holder is not None:
                return Sample(f"probably {holder.text}, which was loaded with a NaN")
        if batch is not None:
            return _name_rows(batch, rows)
        if len(candidates) != 1:
            return _list(candidates)
        batch = candidates[0]
        # Labels that no recorded batch has were changed by the loop, which may have shuffled the rows.
        has_other_labels = any(tensor.shape == (batch.size,) and not tensor.is_floating_point() for tensor in data)
        rows = None if has_other_labels else _rows_as_delivered(batch, data, rows_of)
        names_rows = rows is not None and len(rows) < batch.size
        condition = ", unless your loop reorders the batch" if names_rows else ""
        return Sample(f"probably {_name_rows(batch, rows).text}{condition}")

    def describe_step(self, step: int) -> Sample | None:
        """List the samples that an earlier step may have trained on."""
        return _list(self._by_timing(step))

    def sample_with_nan(self, step: int) -> Sample | None:
        """Return the one of an earlier step's samples that was loaded with a NaN, if there is one."""
        recorder = self._recorder()
        return None if recorder is None else only_sample_with_nan(self._by_timing(step), recorder.batches())

    def _by_timing(self, step: int) -> list["Batch"]:
        """Return the batches that a step may have used, oldest first. Trainers fetch a whole accumulation ahead."""
        recorder = self._recorder()
        marks = list(self._newest_batches)[: max(len(self._newest_batches) - (self.step - step), 0)]
        if recorder is None or not marks:
            return []
        delivered = [batch for batch in recorder.batches() if batch.number <= marks[-1]]
        own = [batch for batch in delivered if batch.source.dataset_id == delivered[0].source.dataset_id]
        if not own:
            return []
        # A loader that has been idle for longer than any gradient accumulation is not the one that feeds the model.
        if len(marks) > _LONGEST_ACCUMULATION and marks[-1] == marks[-_LONGEST_ACCUMULATION - 1]:
            return []
        bursts = (sum(start < batch.number <= end for batch in own) for start, end in itertools.pairwise(marks))
        # Accelerate and Lightning fetch one more, to learn which batch is the last.
        count = max(bursts, default=0) + 1
        unused = own[0].earlier + 1 - step
        if 0 <= unused < count:
            count = unused + 1
        return own[:count][::-1]


def _rows_as_delivered(batch: "Batch", data: Sequence[Tensor], rows_of: Callable[[int], Rows | None]) -> Rows | None:
    """Return the bad rows, or None if they are unclear or evidently not in the loader's order."""
    rows = rows_of(batch.size)
    fields = (field.tensor() for field in batch.fields.values() if not field.is_list)
    return None if rows is None or is_reordered(data, fields, batch.size) else rows


def _find_shifted(data: Sequence[Tensor], batches: Sequence["Batch"]) -> "Batch | None":
    """Return the one batch whose labels, moved one to the left as a language model does, are among the tensors."""
    targets = [tensor for tensor in data if not tensor.is_floating_point()]
    matches = [
        batch
        for batch in batches
        if any(_is_shifted(target, field.tensor()) for field in batch.fields.values() for target in targets)
    ]
    return matches[0] if len(matches) == 1 else None


def _is_shifted(target: Tensor, labels: Tensor | None) -> bool:
    if labels is None or labels.dim() != 2 or labels.dtype != target.dtype or labels.shape[1] < 2:
        return False
    rows, length = labels.shape
    if target.numel() not in (rows * length, rows * (length - 1)):  # The last position is padded or dropped.
        return False
    return target.reshape(rows, -1)[:, : length - 1].equal(labels[:, 1:])


def _name_rows(batch: "Batch", rows: Rows | None) -> Sample:
    if batch.size == 1:
        return batch.sample(0)
    if rows is None or len(rows) == batch.size:
        return batch.describe()
    samples = [batch.sample(row) for row in sorted(rows)[:_MOST_NAMED]]
    if len(rows) == 1:
        return samples[0]
    rest = f"; and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
    return Sample("; ".join(dict.fromkeys(sample.text for sample in samples)) + rest)


def _list(batches: Sequence["Batch"]) -> Sample | None:
    if not batches:
        return None
    if len(batches) == 1:
        return Sample(f"probably {batches[0].describe().text}")
    indices = [index for batch in batches for index in batch.indices]
    if None in indices:
        return Sample(f"probably in {batches[0].describe().text}, or in the next {len(batches) - 1}")
    listed = list_indices(indices)
    return Sample(f"probably in the last {len(batches)} batches, whose indices in the dataset are {listed}")
