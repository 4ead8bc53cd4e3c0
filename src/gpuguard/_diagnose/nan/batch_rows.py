"""Tells which rows of the batch a bad tensor's values belong to. The graph does not say which axis is the batch."""

from collections.abc import Sequence

from ..._nan.finiteness import RowSums
from ..._nan.graph_nodes import Node, inputs_of, is_parameter, leaves_of, op_name, own_parameter, shape_of, walk
from ..._nan.op_kinds import is_first_layer
from ..._nan.saved_tensors import data_tensors, saved_option

Rows = frozenset[int]

_ALONG_AN_AXIS = (
    "sum nansum mean std var prod logsumexp max min amax amin linalg_vector_norm flip roll sort gather".split()
)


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
    """Return True if the operation's rows come from the batch's, and nothing in the graph before it may move them."""
    earlier = walk(node)
    if any(_may_move_rows(other, batch_size) for other in earlier):
        return False
    # An operation on parameters and numbers alone, such as a penalty on the weights, has no row for a sample.
    takes_data = any(map(is_first_layer, earlier)) or bool(data_tensors(earlier))
    return takes_data or not all(map(is_parameter, leaves_of(earlier)))


def _may_move_rows(node: Node, batch_size: int) -> bool:
    """Return True for an operation that picks rows, as a mixture of experts does, reorders them or sums over them."""
    op = op_name(node)
    if op in ("masked_select", "pack_padded_sequence"):
        return True
    if op in ("index", "index_select"):
        return own_parameter(node) is None  # Indexing a parameter looks up a table, with an id from each sample.
    if op in ("t", "transpose", "permute"):
        return _swaps_alike_axes(node, batch_size) and own_parameter(node) is None
    if op not in _ALONG_AN_AXIS:
        return False
    shape = shape_of(inputs_of(node)[0]) or saved_option(node, "self_sym_sizes")
    axes = saved_option(node, "dims" if op in ("flip", "roll") else "dim")
    axes = axes if isinstance(axes, tuple) else (axes,)
    return shape[0] == batch_size and (0 in axes or -len(shape) in axes) if shape else 0 in axes


def _swaps_alike_axes(node: Node, batch_size: int) -> bool:
    """Return True if another axis of the batch's length becomes the first, after which no shape tells them apart."""
    before, after = shape_of(inputs_of(node)[0]), shape_of((node, 0))
    if not before or not after:  # torch 2.4 hides the shapes, so there any two axes may be alike.
        return True
    if not before[0] == after[0] == batch_size:
        return False
    if order := saved_option(node, "dims"):
        return order[0] not in (0, -len(before))
    return op_name(node) == "t" or any(saved_option(node, name) in (0, -len(before)) for name in ("dim0", "dim1"))
