"""Turns the slots of recorded batches into a `Sample`: its index, its file and the words that name it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..._findings.sample import Basis, Sample
from ..._record.sampler_indices import list_indices
from ..._signals import ignoring
from ..files import files
from ..files.wrappers import find_row
from .batch import Batch

MAX_NAMED = 5  # More samples than these are listed without their files.
_MAX_CANDIDATES = 4096


class Place(NamedTuple):
    """A sample, as one batch delivered it."""

    batch: Batch
    slot: int

    @property
    def index_in_dataset(self) -> int | None:
        return self.batch.indices[self.slot]


def places_in(batches: Iterable[Batch]) -> list[Place]:
    return [Place(batch, slot) for batch in batches for slot in range(batch.size)]


def distinct(places: Iterable[Place]) -> list[Place]:
    """Keep the first place of each sample. The record may have it from two epochs, or from two subsets of a dataset."""
    firsts: dict[object, Place] = {}
    for place in places:
        firsts.setdefault(_address(place) or place, place)
    return list(firsts.values())


def name(places: Sequence[Place], basis: Basis, *, every_file: bool = False) -> Sample:
    """Name one sample, or list several of which it is one. `every_file` is as for `files.find_file`."""
    batch = places[0].batch
    dataset = batch.source.dataset()
    sample = Sample("", basis=basis)
    if all(place.batch is batch for place in places):
        sample = sample._replace(earlier_batches=batch.delivery.earlier, classes=files.class_names(dataset))
    if len(places) > 1:
        return with_candidates(sample._replace(text=_list(places, every_file)), places)

    (place,) = places
    index = place.index_in_dataset
    file = _file(place, every_file)
    # An index need not be the row of the user's file, as after a Hugging Face dataset's `filter` or `shuffle`.
    own_id = files.carried_id(batch.carried(place.slot)) if index is None or file is None else None
    text = ", ".join(filter(None, [_label(place), own_id and f"id {own_id}", file and file.text]))
    return sample._replace(
        text=text,
        index=index,
        source=file.path if file else None,
        identity=_identity(place, file),
        dataset=files.describe_dataset(dataset, batch.source.length),
    )


def with_candidates(sample: Sample, places: Sequence[Place]) -> Sample:
    """Return the sample with these as its candidates, in their order. It has a dataset only if they all share one."""
    candidates: Any = tuple(dict.fromkeys(place.index_in_dataset for place in places))
    is_complete = None not in candidates and len(candidates) <= _MAX_CANDIDATES
    source = places[0].batch.source
    has_one_dataset = all(place.batch.source.dataset_id == source.dataset_id for place in places)
    return sample._replace(
        candidates=candidates if is_complete else None,
        dataset=files.describe_dataset(source.dataset(), source.length) if has_one_dataset else None,
    )


def _address(place: Place) -> tuple[int, int] | None:
    """Return the id of the dataset that reads a sample, and its index there. Samples may share an id or a file."""
    source = place.batch.source
    if (index := place.index_in_dataset) is None:
        return None
    with ignoring(*files.UNEXPECTED_LAYOUT):
        if (row := find_row(source.dataset(), index)) and row.dataset is not None:
            return id(row.dataset), row.position
    return source.dataset_id, index


def _identity(place: Place, file: files.File | None) -> object:
    """Return what is equal for this sample in every epoch, or None if nothing is known to be."""
    # One file may hold many samples, so here it stands for the dataset, which an epoch may load anew.
    if address := _address(place):
        return file.text if file else address[0], address[1]
    batch, slot = place
    if not batch.source.is_stream:
        return None
    # A stream has only its samples' ids and files. One that a neighbour shares is that of a shard or a video.
    slots = (other for other in (slot, slot - 1, slot + 1) if 0 <= other < batch.size)
    own, *others = [
        (files.carried_id(batch.carried(other)), _file(Place(batch, other), every_file=True)) for other in slots
    ]
    return (batch.source.dataset_id, own) if any(own) and own not in others else None


def _list(places: Sequence[Place], every_file: bool) -> str:
    batches = list(dict.fromkeys(place.batch for place in places))
    indices = [place.index_in_dataset for place in places]
    if None in indices and (len(batches) == 1 or len(places) > MAX_NAMED):
        return _batch_label(batches[0]) + (f", or one of {len(batches) - 1} more" if len(batches) > 1 else "")
    if len(places) <= MAX_NAMED:
        named = ((_label(place), _file(place, every_file)) for place in places)
        return "one of " + ", ".join(f"{label} ({file.text})" if file else label for label, file in named)
    has_one_dataset = len({batch.source.dataset_id for batch in batches}) == 1
    return f"one of these indices of the {'dataset' if has_one_dataset else 'datasets'}: {list_indices(indices)}"


def _label(place: Place) -> str:
    if place.index_in_dataset is not None:
        return f"dataset[{place.index_in_dataset}]"
    label = _batch_label(place.batch)
    return label if place.batch.is_one_sample else f"{label}, row {place.slot}"


def _batch_label(batch: Batch) -> str:
    dataset = "an iterable dataset" if batch.source.is_stream else "the loader"
    return f"batch {batch.delivery.position} of {dataset} (from 0)"


def _file(place: Place, every_file: bool) -> files.File | None:
    batch, slot = place
    others = (batch.carried(other) for other in (slot - 1, slot + 1) if 0 <= other < batch.size)
    return files.file_in_sample(batch.carried(slot), others, every_file=every_file) or files.find_file(
        batch.source.dataset(), place.index_in_dataset, every_file=every_file, length=batch.source.length
    )
