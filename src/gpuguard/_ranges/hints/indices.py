"""Hints for indices. They can mean anything, so most of these begin with "if"."""

import math

from ..._report import kinds as roles
from ..._report.out_of_range import Finding
from .common import BY_CLASS, Hint, all_bad_are, counts_up_from, is_marker, is_one_past, may_be_binary_mask

_SHORTEST_SEQUENCE = 8


def covers(found: Finding) -> bool:
    return found.role in (roles.INDEX, roles.FLAT_INDEX, roles.POOL_INDEX)


def _sequence_starts_at(found: Finding) -> int | None:
    return counts_up_from(found) if found.size >= _SHORTEST_SEQUENCE and found.role is roles.INDEX else None


def _may_start_at_one(found: Finding) -> bool:
    """That 0 is missing says nothing unless there are enough values."""
    enough = 2 * math.prod(found.shape) >= found.size
    return is_one_past(found) and found.good is not None and found.good[0] == 1 and enough


def _is_late_in_a_graph_library(found: Finding) -> bool:
    return found.survey is None and found.site.place is not None and "torch_geometric" in found.site.place.filename


HINTS = (
    Hint(
        "pooling",
        lambda f: f.role is roles.POOL_INDEX,
        "If the indices come from pooling an input whose size was rounded down, pass that size as output_size.",
    ),
    Hint(
        "edge list",
        lambda f: f.in_graph_layer,
        "If this is the edge list, it names node {value}, but the graph has {size} nodes, numbered from 0. Either the "
        "edges use other numbers (from 1, or those of the graph that this one was cut from) and must be relabelled, "
        "or the node features lack rows.",
    ),
    Hint(
        "perhaps an edge list",
        _is_late_in_a_graph_library,
        "If this is the edge list, it names a node that the graph lacks. data.validate() checks a graph.",
    ),
    Hint(
        "full cache",
        lambda f: f.site.op.startswith("index_copy") and f.bad[0] == f.size,
        "This writes just past the end. A fixed-size cache or buffer of {size} may have been outgrown.",
    ),
    Hint(
        "indices as offset positions",
        lambda f: _sequence_starts_at(f) == 2,
        "These look like positions that start at 2, as RoBERTa's do. If so, the sequence is too long: {usable} tokens "
        "fit. Truncate the input.",
    ),
    Hint(
        "indices as positions",
        lambda f: _sequence_starts_at(f) == 0,
        "The indices seem to count up past the end. If they are positions, the sequence is too long: truncate it to "
        "{size}. If they number the rows of a batch, take their count from this batch, which may be a short one.",
    ),
    Hint(
        "binary mask as indices",
        may_be_binary_mask,
        "If this is a binary mask of only 0 and 255, map 255 to 1 when you load it.",
    ),
    Hint(
        "void label as an index",
        lambda f: is_marker(f) and f.value != -1,
        "{value} usually marks void or unlabelled entries, but {op} has no ignore_index. If so, replace them with 0 "
        "first, and mask them out of the result.",
    ),
    Hint(
        "no wrapping",
        lambda f: f.low == 0 and -f.size <= f.value < 0,
        "Negative indices do not count from the end in {op}, as they do in x[index]. If {value} should, add {size}. "
        "If it marks padding, replace it with 0 and mask it out of the result.",
    ),
    Hint(
        "one channel",
        lambda f: f.site.op in BY_CLASS and f.size == 1 and all_bad_are(f, 1),
        "If this is a 0/1 mask, it needs two output channels, and there is one. Give the model two, or use a binary "
        "loss.",
    ),
    Hint(
        "two-class table",
        lambda f: f.site.op == "gather" and f.size == 2 and f.bad[0] > 0,
        "If this dimension has an entry for each of two classes, the targets have more. If {largest} is a real "
        "class, it needs {needed} entries.",
    ),
    Hint(
        "indices from 1",
        _may_start_at_one,
        "Index {value} is one past the end, and none here is 0. If they are ids that don't start at 0, map them to "
        "0..{high}. If they are computed from coordinates, one on the far edge must be clamped to {high}.",
    ),
    Hint(
        "one past the end",
        is_one_past,
        "Index {value} is one past the end. If it is computed from a coordinate on the far edge, as of an image, "
        "clamp it to {high}. If it is a length, subtract 1. If it is an id, the dimension may be one short.",
    ),
    Hint(
        "perhaps labels",
        lambda f: f.site.op in BY_CLASS and f.bad[0] > 0,
        "If the indices are class labels, either there are more classes than {size}, or some labels are corrupt. "
        "{audit} tells which.",
    ),
)
