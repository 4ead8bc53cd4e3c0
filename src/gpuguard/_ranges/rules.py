"""Which operators are checked, and which values each accepts.

A rule takes the operator's arguments and names the tensors that must lie in a range. A condition that is
no range and that the kernel has no test for (a mask's count) becomes one on a derived tensor, so it needs
no wait either. Rules also run on symbolic shapes, so they read no values.
"""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._report import kinds as roles
from .._report.kinds import Role
from . import locator as callsite
from .range_check import Bound, Bounds

Function = TypeVar("Function", bound=Callable[..., Bounds])

_INDEX_TYPES = (torch.int64, torch.int32)
_NARROW_TYPES = (torch.int16, torch.int8, torch.uint8, torch.bool)
_MASK_TYPES = (torch.bool, torch.uint8)
_INT64_MAX = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Rule:
    group: str
    bounds: Callable[..., Bounds]
    #: What torch on the CPU would let through, and so is checked before the operator runs.
    before_cpu: Callable[..., Bounds] | None = None
    #: Whether torch's CUDA kernel asserts. If not, record mode waits too.
    asserts: bool = True
    #: Whether torch may have reshaped the user's tensor on the way here.
    reshaped: bool = False
    #: Whether the operator, and its backward, are safe on a copy with a stand-in for each bad value.
    mendable: bool = False
    #: The argument that each bound checks. Given only if the bounds follow from nothing but those arrays' layouts,
    #: the first argument's shape, and the arguments in `numbers`. Then a repeated call can take a shortcut.
    arrays: tuple[int, ...] = ()
    numbers: slice = field(default_factory=lambda: slice(0))
    #: Given the arguments and the calling frame, the operator that is sure to get the same values next, and the id of
    #: the frame that will call it.
    followed_by: Callable[[Sequence[Any], FrameType | None], tuple[str, int] | None] | None = None

    def is_in(self, groups: Collection[str]) -> bool:
        return self.group in groups or (self.group == "gather" and "indexing" in groups)

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], before_cpu: bool = False) -> Bounds:
        try:
            return ((before_cpu and self.before_cpu) or self.bounds)(*args, **kwargs)
        except (IndexError, RuntimeError, ValueError):  # bad shapes or dimensions are torch's to report
            return ()


#: By operator. A name covers its in-place form and all overloads, unless it names an overload.
RULES: dict[str, Rule] = {}


def rule(group: str, *operators: str, **options: Any) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        for name in (name if "::" in name else f"aten::{name}" for name in operators):
            if name in RULES:
                raise ValueError(f"{name} has a rule already")
            RULES[name] = Rule(group, function, **options)
        return function

    return declare


def _is_zero(size: int) -> bool:
    return type(size) is int and size == 0  # comparing a symbolic size would add a guard


def _indices(role: Role, index: Tensor, size: int, *, wrap: bool = False) -> Bounds:
    """Another dtype is torch's to refuse."""
    return [Bound(role, index, -size if wrap else 0, size - 1)] if index.dtype in _INDEX_TYPES else ()


def _floats(role: Role, values: Tensor, high: float) -> list[Bound]:
    return [Bound(role, values, 0, high)] if values.is_floating_point() else []


# Losses


def _smoothing(args: Sequence[Any], frame: FrameType | None) -> tuple[str, int] | None:
    """With class weights, label smoothing gathers each target's weight."""
    if len(args) > 2 and args[2] is not None and frame and callsite.is_running(frame, "cross_entropy"):
        return ("gather", id(frame)) if frame.f_locals["label_smoothing"] else None
    return None


@rule("losses", "nll_loss_forward", arrays=(1,), numbers=slice(4, None), mendable=True, followed_by=_smoothing)
@rule(
    "losses",
    "nll_loss2d_forward",
    arrays=(1,),
    numbers=slice(4, None),
    mendable=True,
    followed_by=_smoothing,
    reshaped=True,
)
def class_targets(
    input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore: int = -100, *_: Any, **__: Any
) -> Bounds:
    dtype, shape = target.dtype, input.shape
    if dtype is torch.int64 or (dtype is torch.uint8 and len(shape) <= 2):
        return (Bound(roles.TARGET, target, 0, shape[len(shape) > 1] - 1, ignore),)
    return ()


_CHUNKED = "torch_nn::_linear_cross_entropy_batch_chunked"


@rule("losses", _CHUNKED, f"{_CHUNKED}_no_reduction")
def _chunked_targets(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Any, weight: Any, *rest: Any
) -> Bounds:
    ignore = rest[1] if isinstance(rest[0], str) else rest[0]  # one form takes a reduction first
    return [Bound(roles.TARGET, target, 0, linear_weight.shape[0] - 1, ignore)] if target.dtype == torch.int64 else ()


@rule("losses", "scatter_.value", reshaped=True)
def _one_hot(self: Tensor, dim: int, index: Tensor, value: Any) -> Bounds:
    """On a GPU, one_hot is zeros(...).scatter_(-1, tensor.unsqueeze(-1), 1), with no check of its own."""
    if dim == -1 and self.dtype == torch.int64 and value == 1 and index.shape == (*self.shape[:-1], 1):
        return classes(index, self.shape[-1])
    return ()


def classes(tensor: Tensor, num_classes: int) -> Bounds:
    return _indices(roles.CLASS, tensor, num_classes)


@rule("losses", "binary_cross_entropy", arrays=(0, 1))
def _binary_targets(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Bounds:
    return _floats(roles.PREDICTION, input, 1) + _floats(roles.SOFT_TARGET, target, 1)


@rule("losses", "multi_margin_loss")
def _margin_targets(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Bounds:
    return _indices(roles.TARGET, target, input.shape[-1] if input.dim() else 1)


@rule("losses", "multilabel_margin_loss_forward", asserts=False)
def _label_lists(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Bounds:
    if target.dtype != torch.int64:
        return ()
    if not target.is_cpu:  # there any negative label ends a list, and nothing after it is read
        target = target.masked_fill((target < 0).cumsum(-1) > 0, -1)
    return [Bound(roles.TARGET, target, -1, (input.shape[-1] if input.dim() else 1) - 1)]


def _ctc_targets(log_probs: Tensor, targets: Tensor, _: Any, lengths: Any, *__: Any, **___: Any) -> Bounds:
    """Entries past the target lengths are padding, and may hold anything."""
    width, padded = targets.shape[-1], targets.dim() == 2
    if isinstance(lengths, Tensor) or (min(lengths) if padded else sum(lengths)) < width:
        lengths = torch.as_tensor(lengths, device=targets.device)
        ends = lengths.reshape(-1, 1) if padded else lengths.sum()
        targets = targets.masked_fill(torch.arange(width, device=targets.device) >= ends, 0)
    return _indices(roles.CTC_LABEL, targets, log_probs.shape[-1])


rule(
    "losses", "_ctc_loss", "_cudnn_ctc_loss", "miopen_ctc_loss", before_cpu=_ctc_targets, asserts=False, reshaped=True
)(_ctc_targets)

# Embeddings


@rule("embeddings", "embedding", arrays=(1,), mendable=True)
def _ids(weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> Bounds:
    rows, width = weight.shape
    return (Bound(roles.ID, ids, 0, rows - 1),) if ids.dtype in _INDEX_TYPES and not _is_zero(width) else ()


def _lookup(args: Sequence[Any], frame: FrameType | None) -> tuple[str, int] | None:
    public = frame and frame.f_back
    return ("embedding", id(public)) if public and callsite.is_running(public, "embedding") else None


@rule("embeddings", "embedding_renorm", reshaped=True, followed_by=_lookup)
def _renormed_ids(weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> Bounds:
    """The operator wraps a negative id. But for `max_norm`, a lookup follows that does not."""
    bounds = _ids(weight, ids)
    if bounds and callsite.frames(sys._getframe())[1] is None:
        bounds[0].low = -weight.shape[0]
    return bounds


def _bag_offsets(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Bounds:
    return _bags(weight, ids, offsets)[1:]


_BAGS = "_embedding_bag", "_embedding_bag_forward_only"


@rule("embeddings", *_BAGS, arrays=(1, 2), before_cpu=_bag_offsets, reshaped=True, mendable=True)
def _bags(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Bounds:
    """torch widens the narrower of ids and offsets to the other's dtype."""
    wide, other = (ids.dtype, offsets.dtype) if ids.dtype in _INDEX_TYPES else (offsets.dtype, ids.dtype)
    count, rows = ids.numel(), weight.shape[0]
    if wide not in _INDEX_TYPES or other not in _INDEX_TYPES + _NARROW_TYPES or offsets.dim() != 1:
        return ()
    if _is_zero(count) or _is_zero(offsets.numel()):
        return ()
    return Bound(roles.ID, ids, 0, rows - 1), Bound(roles.OFFSET, offsets, 0, count)


# Sampling


@rule("sampling", "multinomial", arrays=(0, 0))
def _weights(input: Tensor, *_: Any, **__: Any) -> Bounds:
    if not input.is_floating_point() or _is_zero(input.numel()) or not input.dim():
        return ()
    return Bound(roles.WEIGHT, input, 0, torch.finfo(input.dtype).max), Bound(roles.ROW_SUM, input, 0, 0)


@rule("sampling", "bernoulli.default", "bernoulli.out", "bernoulli.Tensor", "bernoulli.Tensor_out", "bernoulli_.Tensor")
def _probabilities(self: Tensor, p: Any = None, **_: Any) -> Bounds:
    p = self if p is None else p
    return _floats(roles.PROBABILITY, p, 1) if isinstance(p, Tensor) and not _is_zero(self.numel()) else ()


@rule("sampling", "poisson", arrays=(0,))
def _rates(input: Tensor, *_: Any, **__: Any) -> Bounds:
    return _floats(roles.RATE, input, math.inf)


# Indexing


@rule("gather", "gather", "scatter", "scatter_add", "scatter_reduce", arrays=(2,), numbers=slice(1, 2))
@rule("indexing", "index_select", "index_add", "index_copy", "index_reduce", arrays=(2,), numbers=slice(1, 2))
def _along(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Bounds:
    shape = self.shape
    size = shape[dim] if shape else 1
    if index.dtype not in _INDEX_TYPES or (_is_zero(self.numel()) and not _is_zero(size)):  # nothing is read or written
        return ()
    return (Bound(roles.INDEX, index, -size if self.is_sparse else 0, size - 1),)


@rule("indexing", "index_fill")
def _along_wrapping(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Bounds:
    return [Bound(roles.INDEX, index, -bound.high - 1, bound.high) for bound in _along(self, dim, index)]


@rule("indexing", "index", "index_put", "_index_put_impl")
def _subscripts(self: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any) -> Bounds:
    bounds: list[Bound] = []
    masks, dim, shape = [], 0, self.shape
    for index in indices:
        if index is not None and index.dtype in _MASK_TYPES:
            masks.append(index)
            dim += index.dim()
            continue
        if index is not None:
            if _is_zero(index.numel()):
                return ()
            bounds += _indices(roles.INDEX, index, shape[dim], wrap=True)
        dim += 1
    for mask in masks:  # one that selects nothing broadcasts the indices away
        for bound in bounds:
            bound.array = bound.array * mask.any().to(bound.array.device)
    return () if _is_zero(self.numel()) else bounds


@rule("indexing", "take", "put")
def _flat(self: Tensor, index: Tensor, *_: Any, **__: Any) -> Bounds:
    return () if _is_zero(self.numel()) else _indices(roles.FLAT_INDEX, index, self.numel(), wrap=True)


@rule("indexing", "masked_scatter")
def _mask_count(self: Tensor, mask: Tensor, source: Tensor, **_: Any) -> Bounds:
    if mask.dtype != torch.bool:
        return ()
    return [Bound(roles.MASK_COUNT, torch.broadcast_tensors(mask, self)[0].sum(), 0, source.numel())]


@rule("indexing", "max_unpool2d", "max_unpool3d", reshaped=True)
def _pool_indices(self: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any) -> Bounds:
    return _indices(roles.POOL_INDEX, indices, math.prod(output_size))


@rule("indexing", "repeat_interleave.Tensor", "repeat_interleave.Tensor_out")
def _repeats(repeats: Tensor, *, output_size: int | None = None, **_: Any) -> Bounds:
    if repeats.dtype not in _INDEX_TYPES or _is_zero(repeats.numel()):
        return ()
    bounds = [Bound(roles.REPEAT, repeats, 0, _INT64_MAX)]
    if output_size is not None:
        bounds.append(Bound(roles.REPEAT_SUM, repeats.sum(), output_size, output_size))
    return bounds
