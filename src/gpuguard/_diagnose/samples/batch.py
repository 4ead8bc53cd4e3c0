"""A recorded batch, and the words that name its samples."""

import functools
import math
from collections.abc import Sequence

from ..._findings.sample import Sample
from ..._record.delivery import Delivery
from ..._record.recorded_fields import Field, read_fields
from ..._record.sampler_indices import list_indices
from ..._record.snapshot import EACH, READY_BATCH, Path, unpack_samples
from ..._text import printable
from ..files import files
from ..files.batch_order import may_reorder
from ..files.wrappers import find_row, inner_datasets, is_skip_bad
from . import collation

_MAX_NAMED = 5  # More samples than these are listed without their files.


class Batch:
    """A recorded batch, decoded. Use it inside `unobserved()`. It makes no CUDA call."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self.number = delivery.number
        self.earlier = delivery.earlier
        self.graph_nodes = delivery.graph_nodes
        self.backward_passes = delivery.backward_passes
        self.position = delivery.position
        self.source = delivery.source
        self.fields: dict[Path, Field] = read_fields(delivery.leaves, delivery.kept)
        self._is_one_sample = not self.source.collates and type(delivery.indices) is not list
        #: Whether a collate function of the user's has made the batch, so that a row need not be its sample.
        self._may_be_reordered = self.source.has_custom_collate and delivery.samples != READY_BATCH

    @functools.cached_property
    def indices(self) -> list[object]:
        """Return an index for each sample. It is None for a stream's, and for one that the record could not copy."""
        asked = self._delivery.indices
        if self._is_one_sample:
            return [asked]
        asked = asked if isinstance(asked, list) else []
        if asked and not self.source.is_stream:
            return asked
        # A stream's last batch may be short.
        if self._may_be_reordered:
            return [None] * len(self._noted_samples or asked)
        shapes = (field.shape for field in self.fields.values() if not field.is_list)
        return [None] * next((shape[0] for shape in shapes if shape), len(asked))

    @property
    def size(self) -> int:
        """Return the number of samples, or 0 if nothing tells."""
        return len(self.indices)

    @functools.cached_property
    def _noted_samples(self) -> list[dict[Path, Field]]:
        """Return the fields of each sample as the collate function got it, or nothing if those are not known."""
        if not self._may_be_reordered or not self._delivery.samples:
            return []
        samples = [read_fields(leaves) for leaves in unpack_samples(self._delivery.samples)]
        asked = self._delivery.indices
        # A dataset's `__getitems__` may leave samples out, and then nothing says whose index is whose.
        is_unpaired = isinstance(asked, list) and not self.source.is_stream and len(asked) != len(samples)
        return [] if is_unpaired else samples

    @functools.cached_property
    def _dataset_may_reorder(self) -> bool:
        """Return True if the dataset got all indices at once, and may not have kept to their order."""
        method = "__getitems__" if self.source.collates else "__getitem__"
        return not self.source.is_stream and may_reorder(self.source.dataset(), method)

    def slots_of_value(self, field: Field, position: int) -> list[int]:
        """Return the samples that may have given a value of a flattened field, by their places in `indices`."""
        everyone = list(range(self.size))
        if self._is_one_sample or not everyone or self._dataset_may_reorder:
            return everyone
        if self._may_be_reordered:
            samples = self._noted_samples
            return collation.slots_of_value(self.fields, samples, field, position) if samples else everyone
        if field.is_list and self.source.collates and not self.source.has_custom_collate:
            # The default collate function turns the samples' lists into one list of tensors, each with all rows.
            has_all_rows = field.shape[0] % self.size == 0
            return [position // math.prod(field.shape[1:]) % self.size] if has_all_rows else everyone
        row = field.row_at(position)
        return [row] if row is not None and field.row_count == self.size else everyone

    def slots_of_row(self, row: int) -> list[int]:
        """Return the samples that a row of the batch may be, by their places in `indices`."""
        everyone = list(range(self.size))
        if self._is_one_sample or row >= self.size or self._dataset_may_reorder:
            return everyone
        if self._may_be_reordered:
            samples = self._noted_samples
            return collation.slots_of_row(self.fields, samples, row, self.size) if samples else everyone
        return [row]

    def sample(self, row: int) -> Sample:
        """Name the sample in a row of the batch, with all of its files."""
        return self.name(self.slots_of_row(row), every_file=True)

    def describe(self) -> Sample:
        """Name the batch, by listing its samples."""
        return self.name(range(self.size), every_file=True)

    def sequence_length(self, field: Field) -> int:
        """Return how long the sequences in a field are, or 0 if it holds none."""
        shape = () if field.is_list else field.shape
        if self._is_one_sample:
            return shape[0] if shape else 0
        if len(shape) not in (2, 3):
            return 0
        is_time_first = shape[0] != self.size == shape[1]
        return shape[0] if is_time_first else shape[1]

    def longest_sample(self, length: int) -> Sample:
        """Name the sample to whose length a collate function has padded the others."""
        if self._dataset_may_reorder:
            return self.name(range(self.size))
        return self.name(collation.slots_of_length(self._noted_samples, length) or range(self.size))

    def address(self, slot: int) -> tuple[int, str] | None:
        """Return the id of the loader's dataset, and the sample's index in it or, in a stream, its own id or path."""
        if not self.source.is_stream:
            index = self.indices[slot]
            return None if index is None else (self.source.dataset_id, repr(index))
        file = files.carried_file(self._carried_texts(slot), every_file=True)
        name = self._carried_id(slot) or (file and file.path)
        return (self.source.dataset_id, name) if name else None

    def _identity(self, slot: int, file: files.File | None) -> object:
        """Return what tells a sample from all others, even if each epoch draws a new `Subset` or reloads its files."""
        address = self.address(slot)
        if address is None:
            return None
        dataset_id, place = files.innermost_place(self.source.dataset(), self.indices[slot]) or address
        # One file may hold many samples, so it stands for the dataset and not for the place in it.
        return (file.path if file else dataset_id, place)

    def key_of(self, field: Field) -> str | int | None:
        """Return the `key` with which `audit` would find a field in the dataset's samples, if that is certain."""
        path = tuple(step for step in field.path if step != EACH)
        is_in_target_dict = len(path) == 2 and path[0] == 1 and type(path[1]) is str
        if not self.source.has_custom_collate:
            return path[-1] if len(path) == 1 or is_in_target_dict else None
        samples = self._noted_samples
        # A collate function may return the fields in any order, so only a name can be trusted.
        return path[-1] if path and type(path[-1]) is str and samples and path in samples[0] else None

    def name(self, slots: Sequence[int], *, every_file: bool = False) -> Sample:
        """Name one sample, or list several of which it is one. `every_file` is as for `files.find_file`."""
        dataset = self.source.dataset()
        facts = Sample("", earlier_batches=self.earlier, classes=files.class_names(dataset))
        if len(slots) != 1:
            return facts._replace(text=self._list(slots, every_file))
        (slot,) = slots
        index = self.indices[slot]
        file = self._file(slot, every_file)
        details = [self._place(slot), file and file.text]
        if self.source.is_stream or index is None or files.is_derived(dataset):
            own_id = self._carried_id(slot) or files.row_id(dataset, index)
            details.insert(1, own_id and f"id {own_id}")
        text = ", ".join(filter(None, details))
        if _was_replaced(dataset, index):
            return facts._replace(text=f"the sample that skip_bad put in the place of {text}")
        if files.is_derived(dataset):
            text += " (the index is into the loader's own dataset, and may not be the row of your file)"
        return facts._replace(
            text=text,
            index=index if type(index) is int else None,
            source=file and file.path,
            identity=self._identity(slot, file),
        )

    def short_name(self, slot: int, *, every_file: bool = False) -> str:
        """Name a sample as one of a list."""
        file = self._file(slot, every_file)
        return f"{self._place(slot)} ({file.text})" if file else self._place(slot)

    def _list(self, slots: Sequence[int], every_file: bool) -> str:
        if not slots or self.source.is_stream or None in self.indices:
            return self._batch_name()
        if len(slots) <= _MAX_NAMED:
            return "one of " + ", ".join(self.short_name(slot, every_file=every_file) for slot in slots)
        return f"one of these indices of the dataset: {list_indices([self.indices[slot] for slot in slots])}"

    def _batch_name(self) -> str:
        dataset = "an iterable dataset" if self.source.is_stream else "the loader"
        return f"batch {self._delivery.position} of {dataset} (from 0)"

    def _place(self, slot: int) -> str:
        if self.indices[slot] is not None:
            return f"dataset[{printable(repr(self.indices[slot]), 100)}]"
        return self._batch_name() if self._is_one_sample else f"{self._batch_name()}, row {slot}"

    def _file(self, slot: int, every_file: bool) -> files.File | None:
        carried = files.carried_file(self._carried_texts(slot), every_file=every_file)
        return carried or files.find_file(self.source.dataset(), self.indices[slot], every_file=every_file)

    def _carried(self, slot: int) -> dict[str, object]:
        """Return a sample's own fields that are one string or one integer, by the last name in their paths."""
        fields, row, rows = self.fields, slot, self.size
        if self._is_one_sample:
            rows = 1
        elif self._may_be_reordered:
            samples = self._noted_samples
            fields, row, rows = (samples[slot] if samples else {}), 0, 1
        carried: dict[str, object] = {}
        for path, field in fields.items():
            items: Sequence[object] = field.texts()
            if not items and math.prod(field.shape) == rows and (values := field.tensor()) is not None:
                items = values.reshape(-1).tolist()
            if len(items) == rows:
                carried.setdefault(str(path[-1]) if path else "", items[row])
        return carried

    def _carried_texts(self, slot: int) -> dict[str, str]:
        return {name: value for name, value in self._carried(slot).items() if isinstance(value, str)}

    def _carried_id(self, slot: int) -> str | None:
        return files.carried_id(self._carried(slot))


def _was_replaced(dataset: object, index: object) -> bool:
    """Return True if `skip_bad` has delivered another sample for this index."""

    def skips(dataset: object) -> bool:
        return is_skip_bad(dataset) or any(map(skips, inner_datasets(dataset)))

    return type(index) is int and skips(dataset) and find_row(dataset, index) is None
