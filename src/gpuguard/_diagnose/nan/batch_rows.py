"""Tells which rows of the batch a bad tensor's values belong to. The graph does not say which axis is the batch."""

import math
from collections.abc import Sequence

import torch

from ..._nan.finiteness import RowSums, is_plain
from ..._nan.graph_nodes import (
    Node,
    has_constant_operand,
    inputs_of,
    is_leaf,
    is_parameter,
    op_name,
    own_parameter,
    shape_of,
    walk,
)
from ..._nan.saved_tensors import TAKE_IDS, read_saved, saved_option

Rows = frozenset[int]

#: They put rows that were picked out back into their places.
_PLACE_ROWS = ("index_add", "index_copy", "index_put", "scatter", "scatter_add", "masked_scatter")
_REDUCTIONS = "sum nansum mean std var prod logsumexp max min amax amin linalg_vector_norm".split()


def bad_rows(all_sums: Sequence[RowSums], batch_size: int, nodes: Sequence[Node]) -> Rows | None:
    """Return the rows in which the bad values began, or None if that is unclear.

    A tensor may allow two readings, as when a sequence is as long as the batch. Later tensors settle that, because a
    NaN spreads along a sequence but stays in its sample.
    """
    leading_axes = {shape[:2] for node in nodes if (shape := shape_of((node, 0)))}
    readings: set[Rows] = set()
    for sums in all_sums:
        own = _readings(sums, batch_size, leading_axes)
        readings = (readings & own or readings) if readings else own
        if len(readings) == 1:
            return readings.pop()
    return None


def _readings(sums: RowSums, batch_size: int, leading_axes: set[tuple[int, ...]]) -> set[Rows]:
    mask = sums.bad_entries()
    if mask.dim() == 0:
        return set()
    first_axis = mask.reshape(len(mask), -1).any(1)
    masks = []
    steps, remainder = divmod(len(mask), batch_size)
    if steps == 1 and not remainder:
        masks.append(first_axis)
    elif not remainder:
        # A linear layer or a loss has flattened two axes into one. Other tensors show in which order.
        if (batch_size, steps) in leading_axes or not leading_axes:
            masks.append(first_axis.reshape(batch_size, steps).any(1))
        if (steps, batch_size) in leading_axes or not leading_axes:
            masks.append(first_axis.reshape(steps, batch_size).any(0))
    if mask.dim() == 2 and mask.shape[1] == batch_size:
        masks.append(mask.any(0))
    readings = {frozenset(rows.nonzero().flatten().tolist()) for rows in masks}
    # That every sample is bad is the wrong reading if there is another.
    return {rows for rows in readings if 0 < len(rows) < batch_size} or {rows for rows in readings if rows}


def keeps_row_order(node: Node, batch_size: int) -> bool:
    """Return True if the operation's rows come from the batch's, in the same order as far as the graph shows."""
    earlier_nodes = walk(node).nodes
    if _has_rows_of_its_own(node, batch_size, set(earlier_nodes)):
        return False
    takes_data = False
    for earlier in earlier_nodes:
        if _reorders(earlier, batch_size):
            return False
        leaves = (source.variable for source, _ in earlier.next_functions if is_leaf(source))
        takes_data = takes_data or not all(map(is_parameter, leaves)) or _takes_data(earlier)
    return takes_data


def _has_rows_of_its_own(node: Node, batch_size: int, unseen: set[Node]) -> bool:
    """Return True if the operation's rows are classes or selected tokens, whose number fits the batch by chance."""
    rows = (shape_of((node, 0)) or ())[:1]
    if rows and rows[0] % batch_size:  # Nobody takes these for samples.
        return False
    # Follow that axis back, through the operations that pass it on, to those that made it.
    waiting = [node]
    for earlier in waiting:
        if _picks_rows(earlier) or _reduces_the_batch(earlier, batch_size):
            return True
        if op_name(earlier) in _PLACE_ROWS:
            continue
        for edge in inputs_of(earlier):
            if edge[0] in unseen and (shape_of(edge) or ())[:1] == rows:
                unseen.remove(edge[0])
                waiting.append(edge[0])
    return False


def _picks_rows(node: Node) -> bool:
    """Return True for indexing that leaves rows out, repeats them or moves them, as a mixture of experts does."""
    op = op_name(node)
    if op in ("masked_select", "pack_padded_sequence"):
        return True
    if op != "index" and not (op == "index_select" and saved_option(node, "dim") == 0):
        return False
    if own_parameter(node) is not None:  # It looks up a table, with an id from each sample.
        return False
    tensors = read_saved(node).tensors
    index = tensors.get("indices[0]", tensors.get("index"))
    if index is None or not is_plain(index):
        return False
    if index.dtype is torch.bool:
        return not index.all()
    return index.dim() == 1 and index.tolist() != list(range(len(index)))


def _reduces_the_batch(node: Node, batch_size: int) -> bool:
    """Return True for a statistic over the batch's axis, such as a sum for each class."""
    if op_name(node) not in _REDUCTIONS:
        return False
    shape = shape_of(inputs_of(node)[0]) or saved_option(node, "self_sym_sizes") or ()
    axes = saved_option(node, "dim")
    axes = axes if isinstance(axes, tuple) else (axes,)
    return shape[:1] == (batch_size,) and (0 in axes or -len(shape) in axes)


def _takes_data(node: Node) -> bool:
    """Return False for an operation on parameters and numbers alone, such as a penalty on the weights."""
    if op_name(node).startswith(TAKE_IDS):
        return True
    if not has_constant_operand(node):
        return False
    saved = read_saved(node)
    constants = (tensor for tensor in saved.tensors.values() if not tensor.requires_grad)
    return not saved.is_complete or any(math.prod(tensor.shape) > 1 for tensor in constants)


def _reorders(node: Node, batch_size: int) -> bool:
    op = op_name(node)
    if op in ("flip", "roll"):
        return 0 in saved_option(node, "dims")
    if op not in ("index", "index_select"):
        return False
    indices = (index for index in read_saved(node).tensors.values() if index.shape == (batch_size,))
    permutations = (index.tolist() for index in indices if is_plain(index) and not index.is_floating_point())
    in_order = list(range(batch_size))
    return any(order != in_order and sorted(order) == in_order for order in permutations)
