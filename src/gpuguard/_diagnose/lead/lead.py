"""The lead on a failure that names no sample: what the latest batches held that the earlier ones did not.

A lead is a fact about the data, and is never worded as the cause. The record of batches is in host memory, so this
makes no CUDA call, and it does not matter which kernel asserted.
"""

from collections.abc import Iterator, Sequence

from ..._record.delivery import Delivery
from ..._torch.unobserved import runs_unobserved
from ..samples.batch import Batch
from ..samples.flight import LAG, by_dataset, in_flight
from .growth import describe_growth
from .novelty import MIN_EARLIER, History


@runs_unobserved
def find_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on an assert, or None if the latest batches are like the others. They are newest first."""
    batches = list(map(Batch, deliveries))
    histories = [(History(own), finished) for own, finished in _datasets(batches, in_flight(batches, None))]
    for history, finished in histories:
        for count in _suspects(history.batches, finished, MIN_EARLIER):
            batch = history.batches[count]
            if text := history.describe_new_value(count) or describe_growth(batch, history.batches[:count]):
                return f"{_subject(batch, batches)} {text}"
    # Where there is nothing to compare with, the ranges are often enough to see a wrong class count.
    return next((history.describe_ranges() for history, finished in histories if finished < MIN_EARLIER), None)


@runs_unobserved
def find_memory_lead(deliveries: Sequence[Delivery]) -> str | None:
    """Return the lead on running out of GPU memory, or None unless a batch in flight is far larger than any before."""
    batches = list(map(Batch, deliveries))
    # The allocation fails at once, so the batch is one of the current step's.
    flying = in_flight(batches, deliveries[0].backward_passes + 1, whole_graph=True) if deliveries else []
    for own, finished in _datasets(batches, flying):
        for count in _suspects(own, finished, 1):
            if text := describe_growth(own[count], own[:count]):
                return f"{_subject(own[count], batches)} {text}"
    return None


def _datasets(batches: Sequence[Batch], flying: Sequence[Batch]) -> Iterator[tuple[list[Batch], int]]:
    """Yield the batches of each dataset in flight, oldest first, and how many of them the loop has finished with."""
    for own in by_dataset(batches):
        if count := sum(batch in flying for batch in own):
            yield own[::-1], len(own) - count


def _suspects(own: Sequence[Batch], finished: int, min_earlier: int) -> Iterator[int]:
    """Yield the positions of a dataset's unfinished batches, newest first, if enough others came before them."""
    # A loop that builds no graph has all of its batches in flight, but has got through all except the latest.
    first = finished or len(own) - LAG - 1
    return reversed(range(max(first, min_earlier), len(own)))


def _subject(batch: Batch, batches: Sequence[Batch]) -> str:
    age = batches.index(batch)
    return f"One of the last {age + 1} batches" if age else "The last batch"
