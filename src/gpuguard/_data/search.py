"""Looks through the loaders' last batches for the sample behind a finding. It would rather name none than guess."""

import math
import random
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._report.out_of_range import Finding, Sample
from . import reread
from .history import Batch
from .likeness import VARIED, Likeness, compare, sizes_fit
from .sources.files import Locator

_THOROUGH_SECONDS = 1.0  # even a sure match might have a twin, so the search goes on for this long
_SURE, _SURE_IF_RARE = 16, 4  # values, for a match that chance does not explain
_FEW = 5  # the most samples worth listing
_REREADS = 8


class _Suspect(NamedTuple):
    """A sample that holds the bad value."""

    batch: Batch
    key: Any
    path: reread.Path
    values: Tensor
    likeness: Likeness | None  # of its batch to the checked tensor
    in_place: bool  # whether the tensor's shape puts the bad value in this sample


def search(
    finding: Finding, values: Tensor | None, batches: list[Batch], seconds: float
) -> tuple[Sample, int | None] | None:
    """The sample, and its batch's stamp if that is certain."""
    random.seed(0)  # a fork reseeds it
    return _Search(finding, values, seconds).run(batches)


class _Search:
    def __init__(self, finding: Finding, values: Tensor | None, seconds: float) -> None:
        self.finding, self.started, self.seconds = finding, time.monotonic(), seconds
        self.floats = isinstance(finding.value, float)
        self.value = math.inf if math.isnan(finding.value) else finding.value
        # A gather by label gets the labels clamped, and knows nothing of the -100 in the dataset.
        self.ignored = -100 if finding.ignored is None and finding.value != -100 else finding.ignored
        self.checked = None if values is None else self._listed(self._normal(values.detach()))
        self.suspects: list[_Suspect] = []
        #: For each dataset's field, how many samples are "clean", "hold" the value or have "other" bad ones,
        #: and in how many it is the sample's own "index".
        self.census: defaultdict[object, Counter[str]] = defaultdict(Counter)
        self.complete = True  # whether every sample that may be behind the finding was read

    def run(self, batches: list[Batch]) -> tuple[Sample, int | None] | None:
        for feed in {id(batch.feed.dataset): batch.feed for batch in batches}.values():
            reread.act_as_worker(feed)
        for batch in batches:
            if (self._past(_THOROUGH_SECONDS) and self._has_found_it()) or not self._read(batch):
                self.complete = False
                break
        plausible = [each for each in self.suspects if self._is_labels(each)]
        best = max((each.likeness or Likeness.UNKNOWN for each in plausible), default=None)
        suspects = [each for each in plausible if (each.likeness or Likeness.UNKNOWN) == best]
        if len({_identity(each) for each in suspects}) > _FEW:
            return None
        confirmed = []
        for suspect in suspects:
            again = self._read_again(suspect)
            if 2 * sum(bool((each == self.value).any()) for each in again) <= len(again):
                return None  # a random transform makes the value, in any sample
            # A batch that is unlike the tensor is innocent, unless a random crop explains the difference.
            own = suspect.values.sort().values
            if suspect.likeness is not None or not all(torch.equal(own, each.sort().values) for each in again):
                confirmed.append(suspect)
        return self._name(confirmed) if confirmed else None

    def _has_found_it(self) -> bool:
        return any(each.likeness is Likeness.SAME and self._is_sure(each) for each in self.suspects)

    def _past(self, seconds: float) -> bool:
        return time.monotonic() - self.started > seconds

    def _normal(self, values: Tensor) -> Tensor:
        """In a row, and in a type that compares with the bad value."""
        values = values.reshape(-1)
        return values.float().nan_to_num(math.inf, math.inf, -math.inf) if self.floats else values.long()

    def _listed(self, values: Tensor) -> list[float]:
        return (values if self.ignored is None else values[values != self.ignored]).tolist()

    def _read(self, batch: Batch) -> bool:
        """False if the time ran out."""
        keys = reread.keys_of(batch)
        self.complete &= bool(keys)
        columns: defaultdict[reread.Path, dict[int, Tensor]] = defaultdict(dict)
        for slot, fields in enumerate(reread.read(batch, keys)):
            self.complete &= fields is not None
            for path, values in (fields or {}).items():
                columns[path][slot] = values
            if self._past(0.7 * self.seconds):
                return False
        for path, rows in columns.items():
            self._examine(batch, keys, path, rows)
        return True

    def _examine(self, batch: Batch, keys: list[Any], path: reread.Path, rows: dict[int, Tensor]) -> None:
        """One field of one batch, by the samples' places in it."""
        finding, sizes = self.finding, [row.numel() for row in rows.values()]
        sequences = all(row.dim() == 1 for row in rows.values()) and max(sizes) > 1
        if not sizes_fit(math.prod(finding.shape), sum(sizes), len(rows), sequences):
            return
        joined = torch.cat([row.reshape(-1) for row in rows.values()])
        if not self.floats and joined.is_floating_point() and not torch.equal(joined, joined.floor()):
            return
        joined = self._normal(joined)
        bad = (joined < finding.low) | (joined > finding.high)
        bad = bad if self.ignored is None else bad & (joined != self.ignored)
        dirty = {}
        if bad.any():
            pieces = zip(rows, joined.split(sizes), bad.split(sizes), strict=True)
            dirty = {slot: row for slot, row, flags in pieces if flags.any()}
        holders = {slot: row for slot, row in dirty.items() if (row == self.value).any()}
        census = self.census[id(batch.feed.dataset), path]
        census.update(clean=len(rows) - len(dirty), hold=len(holders), other=len(dirty) - len(holders))
        if len(joined) == len(keys) and joined.tolist() == keys:
            census["index"] += len(keys)
        if not holders:
            return

        likeness: Likeness | None = Likeness.UNKNOWN
        if self.checked is not None:
            likeness = compare(self.checked, self._listed(joined), self.value, len(rows) * sequences)
        for slot, row in holders.items():
            in_place = slot == self._place(len(keys), row.numel())
            self.suspects.append(_Suspect(batch, keys[slot], path, row.clone(), likeness, in_place))
            if likeness is Likeness.SAME and finding.survey:  # the finding is the tensor's first bad value
                break

    def _place(self, samples: int, size: int) -> int | None:
        """Which sample the bad value would be in, if the batch kept its order. This one has `size` values."""
        shape, position = self.finding.shape or (1,), self.finding.position or (0,)
        by_sample = shape[0] == samples or (len(shape) == 1 and shape[0] % samples == 0)
        return position[0] * samples // shape[0] if by_sample and (size > 1 or math.prod(shape) == samples) else None

    def _is_sure(self, suspect: _Suspect) -> bool:
        """Whether it matches so well that the unread batches can hardly do so too."""
        rare = all(each.batch is suspect.batch for each in self.suspects if each.path == suspect.path)
        return self._matches(suspect) and len(self.checked or ()) >= (_SURE_IF_RARE if rare else _SURE)

    def _matches(self, suspect: _Suspect) -> bool:
        loosely = suspect.likeness is Likeness.SHARED and len(set(self.checked or ())) >= VARIED
        return loosely or suspect.likeness is Likeness.SAME

    def _is_labels(self, suspect: _Suspect) -> bool:
        """An image or an id may hold the same number, but then most samples are out of range there."""
        if suspect.likeness is Likeness.SAME and len(self.checked or ()) > 1 and not _is_collated(suspect):
            return True
        census = self.census[id(suspect.batch.feed.dataset), suspect.path]
        is_index = census["index"] == census["clean"] + census["hold"] + census["other"]
        most_holders = max(census["clean"], 1 if suspect.likeness else 0)
        return 3 * census["other"] <= census["clean"] and census["hold"] <= most_holders and not is_index

    def _read_again(self, suspect: _Suspect) -> list[Tensor]:
        found: list[Tensor] = []
        while len(found) < _REREADS and not (found and self._past(0.8 * self.seconds)):
            (fields,) = reread.read(suspect.batch, [suspect.key])
            found.append(self._normal((fields or {}).get(suspect.path, suspect.values[:0])))
        return found

    def _name(self, suspects: list[_Suspect]) -> tuple[Sample, int | None]:
        stamp, *other_stamps = {each.batch.stamp for each in suspects}
        samples = {_identity(each): each for each in suspects}.values()
        sources = [Locator(each.batch.feed.dataset, not self._past(0.7 * self.seconds))(each.key) for each in samples]
        names = [f"dataset[{each.key!r:.200}]" for each in samples]
        if len(samples) > 1:
            listed = (f"{name} ({source})" if source else name for name, source in zip(names, sources, strict=True))
            sure = not other_stamps and suspects[0].likeness
            return Sample(f"one of {', '.join(listed)}"), stamp if sure else None

        text = ", ".join(filter(None, [names[0], sources[0]]))
        if not any(map(self._is_certain, suspects)):
            return Sample(f"perhaps {text}, which was loaded lately and holds this value"), None
        if all(map(_is_collated, suspects)):
            text += ", after collate_fn"
        key = suspects[0].key
        # The same sample in two epochs is past in the earlier one.
        return Sample(text, key if isinstance(key, int) else None, sources[0]), min([stamp, *other_stamps])

    def _is_certain(self, suspect: _Suspect) -> bool:
        """Given that no other sample was found."""
        if self._matches(suspect):
            return self.complete or self._is_sure(suspect)
        return suspect.in_place and (self.complete or len(reread.keys_of(suspect.batch)) > 1)


def _identity(suspect: _Suspect) -> tuple[int, str]:
    return id(suspect.batch.feed.dataset), repr(suspect.key)


def _is_collated(suspect: _Suspect) -> bool:
    return suspect.path[:1] == (reread.COLLATED,)
