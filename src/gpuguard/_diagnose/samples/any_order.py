"""Traces a bad value whose tensor has lost the batch's order, as under mixup, a filter or a detector's matching."""

import torch

from ..._findings.sample import Basis
from .naming import Place, distinct
from .overlap import count_shared, rearrangements
from .search import MIN_VALUES, Holder, Match, Search

_MIN_SHARE_OF_TOKENS = 0.8  # Masked language modelling replaces some.


def only_holder(search: Search) -> list[Match]:
    """Find the only batch in flight that holds a value which is foreign to its field, if the tensor fits that field."""
    holders = [holder for holder in search.holders_in_flight if search.census(holder.batch, holder.field).has_labels]
    if not holders and search.is_of_unknown_step:
        # A loop that never waits for the GPU may be any way ahead. Only a value that no label resembles shows how far.
        older = search.holders(search.recorded)
        holders = [holder for holder in older if search.census(holder.batch, holder.field).is_far]
    source = next((holder for holder in holders if _may_be_source(search, holder)), None)
    if search.count < MIN_VALUES or source is None:
        return []
    holders.sort(key=lambda holder: holder is not source)
    matches = [Match(holder.batch, holder.field, search.slots_holding(holder), Basis.ONLY_HOLDER) for holder in holders]
    places = distinct(Place(match.batch, slot) for match in matches for slot in match.slots)
    return matches if len({place.batch for place in places}) == 1 else []


def _may_be_source(search: Search, holder: Holder) -> bool:
    has_one_label_each = holder.values.numel() <= holder.batch.size and not holder.field.is_list
    # One label for each sample is no part of a mask or of a table of features.
    is_too_large = not holder.field.is_list and search.count == holder.batch.size < holder.values.numel()
    if is_too_large or not search.census(holder.batch, holder.field).is_stray:
        return False
    if search.checked is None:  # Only the value's place is left to compare.
        views = (view.reshape(-1) for view in rearrangements(holder.values, search.count))
        return any(search.value in view[search.position : search.position + 1] for view in views)
    checked = search.checked[search.is_counted(search.checked)]
    offered = holder.values[search.is_counted(holder.values)]
    # With no order, nothing shows whether a table of classes has made a value near the range from another label.
    if (has_one_label_each or holder.values.dim() > 2) and not search.census(holder.batch, holder.field).is_far:
        return False
    if has_one_label_each:
        # If the tensor has the value more often, the first may be from somewhere else.
        has_enough = bool((offered == search.value).sum() >= (checked == search.value).sum())
        fits = has_enough and count_shared(checked, offered) == min(len(checked), len(offered))
    else:
        fits = torch.isin(checked, offered).float().mean().item() >= _MIN_SHARE_OF_TOKENS
    return fits and not search.was_rewritten(holder.batch)
