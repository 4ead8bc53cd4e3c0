"""Decides which sample to name for a bad value. It would rather name none than an innocent one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._findings.sample import Sample
from .bad_rows import all_bad_samples
from .batch import Batch
from .matching import BadValue, Match, Search, history_of

_MAX_LISTED = 5
_MAX_MATCHES = 24
_MAX_SUSPECTS_TO_IDENTIFY = 24  # Each takes a search for its file.
_VALUES_FOR_EACH_CLASS = 5  # After this many, a label that has never occurred is a rarity.


class _Suspect(NamedTuple):
    match: Match
    #: The sample's place in its batch.
    slot: int


class Attribution:
    """Names samples, and remembers the batch behind the last finding so that it is not blamed again."""

    def __init__(self) -> None:
        #: By the dataset's id, the number of a batch that the program has used. It has used the earlier ones too.
        self._used: dict[int, int] = {}
        self._last_blamed: tuple[int, int] | None = None
        self._newest_at_last_finding = 0

    def find_sample(self, bad: BadValue, batches: Sequence[Batch]) -> Sample | None:
        """Return the sample or the few samples that the value may have come from. The batches are newest first."""
        if not batches:
            return None
        # Until a loader moves on, a second loss may be looking at the same batch.
        if self._last_blamed and batches[0].number > self._newest_at_last_finding:
            self._used = dict([self._last_blamed])
        matches = self._narrow([match for match in Search(bad, batches).matches() if _blames_data(match, bad, batches)])
        if not matches or len(matches) > _MAX_MATCHES:
            return None
        if len({match.batch.number for match in matches}) == 1:
            self._last_blamed = (matches[0].batch.source.dataset_id, matches[0].batch.number)
            self._newest_at_last_finding = batches[0].number
        return _describe(matches, bad)

    def _narrow(self, matches: list[Match]) -> list[Match]:
        fresh = [match for match in matches if match.batch.number > self._used.get(match.batch.source.dataset_id, 0)]
        # A replay buffer does bring an old batch back, but only a close match shows that.
        matches = fresh or [match for match in matches if match.is_strong]
        # In a notebook, the record still has the batches of the datasets that earlier cells made.
        return [match for match in matches if match.batch.source.dataset() is not None] or matches


def _blames_data(match: Match, bad: BadValue, batches: Sequence[Batch]) -> bool:
    """Return False if the sample holds an ordinary label, which the loop has moved out of range by adding to it."""
    held = bad.value - match.change.shift
    if not match.change.shift or not bad.low <= held <= bad.high:
        return True
    history = history_of(batches, match.batch.source.dataset_id, match.field.path)
    others = [values for batch, values in history if batch is not match.batch]
    has_seen_enough = sum(values.numel() for values in others) >= _VALUES_FOR_EACH_CLASS * (bad.high - bad.low + 1)
    return has_seen_enough and not any(bool((values == held).any()) for values in others)


def _find_suspects(matches: list[Match]) -> list[_Suspect]:
    """Return the samples that the matches point to. Each is there once, as its newest batch had it."""
    suspects: dict[object, _Suspect] = {}
    for match in matches:
        for position in match.positions:
            for slot in match.batch.slots_of_value(match.field, position):
                # The same sample may be in the record twice, from two epochs.
                address = match.batch.address(slot) or (match.batch.number, slot)
                suspects.setdefault(address, _Suspect(match, slot))
    # A sample that two datasets hold has two addresses, and only its identity shows that it is one sample.
    if len(suspects) > _MAX_SUSPECTS_TO_IDENTIFY or len({match.batch.source.dataset_id for match in matches}) < 2:
        return list(suspects.values())
    distinct: dict[object, _Suspect] = {}
    for key, suspect in suspects.items():
        distinct.setdefault(suspect.match.batch.name([suspect.slot]).identity or key, suspect)
    return list(distinct.values())


def _describe(matches: list[Match], bad: BadValue) -> Sample | None:
    suspects = _find_suspects(matches)
    if not suspects:
        return None
    every_file = isinstance(bad.value, float) and not math.isfinite(bad.value)
    match = suspects[0].match
    if any(suspect.match.batch is not match.batch for suspect in suspects):
        if len(suspects) > _MAX_LISTED:
            return None
        names = (suspect.match.batch.short_name(suspect.slot) for suspect in suspects)
        return Sample(f"one of {', '.join(names)}")

    sample = match.batch.name(sorted(suspect.slot for suspect in suspects), every_file=every_file)
    if match.field.was_changed:
        return Sample(f"perhaps {sample.text}, but the program changed the batch after it was loaded")
    if not any(other.is_aligned or other.evidence for other in matches):
        return Sample(f"perhaps {sample.text}, which was loaded lately and holds this value")
    if match.change.grid:
        values = match.field.tensor()
        assert values is not None
        if bad.tensor is None:  # Among many coordinates, one falls into this cell by chance.
            sample = Sample(f"perhaps {sample.text}")
        return sample._replace(text=f"{sample.text}, which holds {float(values.reshape(-1)[match.positions[0]]):.4g}")
    if match.change.shift:
        change = "added 1" if match.change.shift > 0 else "subtracted 1"
        sample = sample._replace(
            text=f"{sample.text}, which holds {bad.value - match.change.shift}; the program {change}"
        )
    # The other columns of a table of categories have ranges of their own, so `key` must not send an audit to them.
    shape = match.field.shape
    is_one_column = len(shape) == 2 and math.prod(bad.shape) <= shape[0] < math.prod(shape)
    sample = sample._replace(shift=match.change.shift)
    if is_one_column:
        return sample
    return sample._replace(key=match.batch.key_of(match.field), all_bad=all_bad_samples(match, bad))
