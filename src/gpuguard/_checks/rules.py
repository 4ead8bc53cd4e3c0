"""Which operators are checked, and which values each accepts.

A rule is a function with the operator's own parameters. It returns the tensors that must lie in a range, or none for
arguments that torch refuses by itself, such as an index of the wrong dtype. A condition that is no range, such as the
number of elements that a mask selects, becomes a range on a derived tensor. Rules also run on symbolic shapes under
torch.compile, so they read no values.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._findings import kinds
from .._findings.kinds import ValueKind
from .._signals import pass_on_signal
from .._torch.private.dispatcher import CHUNKED_LOSS_OPERATORS
from .._torch.torch_frames import find_callers
from .call import Arguments, RangeCheck, Ranges

Function = TypeVar("Function", bound=Callable[..., Ranges])

_INDEX_TYPES = (torch.int64, torch.int32)
_NARROW_TYPES = (torch.int16, torch.int8, torch.uint8, torch.bool)
_MASK_TYPES = (torch.bool, torch.uint8)
_INT64_MAX = 2**63 - 1
_SUMS_INTEGERS_BY_INDEX_PUT = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14)


@dataclass(frozen=True, slots=True)
class Rule:
    group: str
    function: Callable[..., Ranges]
    #: Gives the ranges that torch's CPU kernel does not check by itself.
    unchecked_on_cpu: Callable[..., Ranges] | None = None
    #: Whether torch's CUDA kernel asserts on a bad value. If not, even record mode syncs.
    asserts: bool = True
    #: Whether torch may have reshaped the user's tensor on its way to this operator.
    reshaped: bool = False
    #: The index of the argument that each range checks. Giving these lets repeated calls use the launch cache, and
    #: promises that the ranges depend only on those arrays' layouts, the first argument's shape, and `scalar_args`.
    array_args: tuple[int, ...] = ()
    #: In place of `array_args`, the index of an argument that is a list of the arrays, with None between them.
    list_arg: int | None = None
    scalar_args: slice = field(default_factory=lambda: slice(0))
    #: True if that promise does not hold under torch.use_deterministic_algorithms.
    depends_on_determinism: bool = False

    def array_places(self, args: Arguments) -> Sequence[int]:
        """Return where each range's array is, among the arguments or in their list, or () if some are derived."""
        if self.list_arg is None:
            return self.array_args
        indices = args[self.list_arg]
        places = [place for place, index in enumerate(indices) if index is not None]
        return () if any(indices[place].dtype in _MASK_TYPES for place in places) else places

    def ranges(self, args: Arguments, kwargs: Mapping[str, Any], only_unchecked_on_cpu: bool = False) -> Ranges:
        """Apply the rule to a call."""
        function = self.unchecked_on_cpu if only_unchecked_on_cpu else self.function
        try:
            return function(*args, **kwargs) if function else ()
        except (IndexError, RuntimeError, ValueError) as error:  # A bad shape or dimension is torch's to report.
            pass_on_signal(error)
            return ()


#: By operator. A name without an overload covers all overloads, and the in-place form too.
RULES: dict[str, Rule] = {}


def rule(group: str, *operators: str, **options: Any) -> Callable[[Function], Function]:
    """Declare the decorated function the rule of these operators. The options are fields of `Rule`."""

    def declare(function: Function) -> Function:
        for operator in operators:
            name = operator if "::" in operator else f"aten::{operator}"
            if name in RULES:
                raise ValueError(f"{name} has a rule already")
            RULES[name] = Rule(group, function, **options)
        return function

    return declare


def _is_zero(size: int) -> bool:
    """Return True for a concrete 0. Comparing a symbolic size would make torch.compile specialise on it."""
    return type(size) is int and size == 0


def _indices(kind: ValueKind, index: Tensor, size: int, *, wraps: bool = False) -> list[RangeCheck]:
    return [RangeCheck(kind, index, -size if wraps else 0, size - 1)] if index.dtype in _INDEX_TYPES else []


def _floats(kind: ValueKind, values: Tensor, high: float) -> list[RangeCheck]:
    return [RangeCheck(kind, values, 0, high)] if values.is_floating_point() else []


# Losses

_NLL_OPTIONS: dict[str, Any] = {"array_args": (1,), "scalar_args": slice(4, None)}


@rule("losses", "nll_loss_forward", **_NLL_OPTIONS)
@rule("losses", "nll_loss2d_forward", **_NLL_OPTIONS, reshaped=True)
def _class_targets(
    input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: int = -100, *_: Any, **__: Any
) -> Ranges:
    shape = input.shape
    if target.dtype is torch.int64 or (target.dtype is torch.uint8 and len(shape) <= 2):
        num_classes = shape[1] if len(shape) > 1 else shape[0]
        return [RangeCheck(kinds.TARGET, target, 0, num_classes - 1, ignore_index)]
    return ()


@rule("losses", *CHUNKED_LOSS_OPERATORS)
def _chunked_targets(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Any, weight: Any, *rest: Any
) -> Ranges:
    if target.dtype != torch.int64:
        return ()
    ignore_index = rest[1] if isinstance(rest[0], str) else rest[0]  # One of the two takes a reduction first.
    return [RangeCheck(kinds.TARGET, target, 0, linear_weight.shape[0] - 1, ignore_index)]


@rule("losses", "scatter_.value")
def _one_hot(self: Tensor, dim: int, index: Tensor, value: Any) -> Ranges:
    """On a GPU, one_hot is `zeros(...).scatter_(-1, tensor.unsqueeze(-1), 1)`, with no check of its own."""
    is_one_hot = dim == -1 and value == 1 and index.shape == (*self.shape[:-1], 1)
    if is_one_hot and self.dtype == index.dtype == torch.int64:
        return [RangeCheck(kinds.CLASS, index, 0, self.shape[-1] - 1, shape=self.shape[:-1])]
    return ()


@rule("losses", "one_hot")
def _whole_one_hot(tensor: Tensor, num_classes: int = -1) -> Ranges:
    """This serves only eager calls on a torch where `scatter_.value` is left alone. With -1, torch syncs as well."""
    if tensor.dtype != torch.int64 or (num_classes < 1 and num_classes != -1):
        return ()
    return _indices(kinds.CLASS, tensor, int(tensor.max()) + 1 if num_classes == -1 else num_classes)


@rule("losses", "binary_cross_entropy", array_args=(0, 1))
def _binary_targets(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Ranges:
    return _floats(kinds.PREDICTION, input, 1) + _floats(kinds.SOFT_TARGET, target, 1)


@rule("losses", "multi_margin_loss")
def _margin_targets(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Ranges:
    return _indices(kinds.TARGET, target, input.shape[-1] if input.dim() else 1)


@rule("losses", "multilabel_margin_loss_forward", asserts=False)
def _label_lists(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Ranges:
    if target.dtype != torch.int64:
        return ()
    if not target.is_cpu:  # On a GPU, any negative label ends its list, and nothing after it is read.
        target = target.masked_fill((target < 0).cumsum(-1) > 0, -1)
    num_classes = input.shape[-1] if input.dim() else 1
    return [RangeCheck(kinds.TARGET, target, -1, num_classes - 1)]


def _ctc_targets(log_probs: Tensor, targets: Tensor, input_lengths: Any, lengths: Any, *_: Any, **__: Any) -> Ranges:
    """Entries past the target lengths are padding, and may hold anything. Targets are in rows, or concatenated."""
    width = targets.shape[-1]
    is_in_rows = targets.dim() == 2
    if isinstance(lengths, Tensor) or (min(lengths) if is_in_rows else sum(lengths)) < width:
        lengths = torch.as_tensor(lengths, device=targets.device)
        ends = lengths.reshape(-1, 1) if is_in_rows else lengths.sum()
        targets = targets.masked_fill(torch.arange(width, device=targets.device) >= ends, 0)
    return _indices(kinds.CTC_LABEL, targets, log_probs.shape[-1])


# Neither the CPU nor CUDA checks CTC's labels, and both read out of bounds on a bad one.
_CTC_OPERATORS = ("_ctc_loss", "_cudnn_ctc_loss", "miopen_ctc_loss")
rule("losses", *_CTC_OPERATORS, unchecked_on_cpu=_ctc_targets, asserts=False, reshaped=True)(_ctc_targets)


# Embeddings


@rule("embeddings", "embedding", array_args=(1,))
def _ids(weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> Ranges:
    rows, width = weight.shape
    return () if _is_zero(width) else _indices(kinds.ID, ids, rows)


@rule("embeddings", "embedding_renorm", reshaped=True)
def _renormalised_ids(weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> Ranges:
    """The operator wraps a negative id. But when torch.nn.functional calls it, a lookup follows that does not."""
    rows, width = weight.shape
    _caller, functional = find_callers(sys._getframe())
    return () if _is_zero(width) else _indices(kinds.ID, ids, rows, wraps=functional is None)


def _bag_offsets(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Ranges:
    """The CPU's kernel looks at the first offset and the last, and refuses a bad one in its own words."""
    ranges = _bags(weight, ids, offsets)[1:]
    return ranges if ranges and offsets[0].item() == 0 and offsets[-1].item() <= ids.numel() else ()


@rule(
    "embeddings",
    "_embedding_bag",
    "_embedding_bag_forward_only",
    unchecked_on_cpu=_bag_offsets,
    reshaped=True,
    array_args=(1, 2),
)
def _bags(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Ranges:
    """torch widens the narrower of ids and offsets to the other's dtype, so only one must be an index type."""
    dtypes = {ids.dtype, offsets.dtype}
    if dtypes.isdisjoint(_INDEX_TYPES) or not dtypes.issubset(_INDEX_TYPES + _NARROW_TYPES) or offsets.dim() != 1:
        return ()
    if _is_zero(ids.numel()) or _is_zero(offsets.numel()):
        return ()
    return [RangeCheck(kinds.ID, ids, 0, weight.shape[0] - 1), RangeCheck(kinds.OFFSET, offsets, 0, ids.numel())]


# Sampling


@rule("sampling", "multinomial", array_args=(0, 0))
def _weights(input: Tensor, *_: Any, **__: Any) -> Ranges:
    if not input.is_floating_point() or _is_zero(input.numel()) or not input.dim():
        return ()
    return [RangeCheck(kinds.WEIGHT, input, 0, torch.finfo(input.dtype).max), RangeCheck(kinds.ROW_SUM, input, 0, 0)]


@rule("sampling", "bernoulli.default", "bernoulli.out", "bernoulli.Tensor", "bernoulli.Tensor_out", "bernoulli_.Tensor")
def _probabilities(self: Tensor, p: Any = None, **_: Any) -> Ranges:
    p = self if p is None else p
    return _floats(kinds.PROBABILITY, p, 1) if isinstance(p, Tensor) and not _is_zero(self.numel()) else ()


@rule("sampling", "poisson", array_args=(0,))
def _rates(input: Tensor, *_: Any, **__: Any) -> Ranges:
    return _floats(kinds.RATE, input, math.inf)


# Indexing along one dimension

_ALONG_OPTIONS: dict[str, Any] = {"array_args": (2,), "scalar_args": slice(1, 2)}


def _index_along(self: Tensor, dim: int, index: Tensor, *, wraps: bool) -> Ranges:
    size = self.shape[dim] if self.dim() else 1
    if _is_zero(self.numel()) and not _is_zero(size):  # Another dimension is empty, so nothing is read or written.
        return ()
    return _indices(kinds.INDEX, index, size, wraps=wraps)


@rule("gather", "gather", **_ALONG_OPTIONS)
@rule("indexing", "index_select", "index_reduce", **_ALONG_OPTIONS)
def _along(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Ranges:
    return _index_along(self, dim, index, wraps=self.is_sparse)


@rule("indexing", "index_fill")
def _filled_along(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Ranges:
    return _index_along(self, dim, index, wraps=True)


@rule("indexing", "index_add", "index_copy", **_ALONG_OPTIONS, depends_on_determinism=True)
def _written_along(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Ranges:
    """Under torch.use_deterministic_algorithms, a GPU writes through index_put_, which wraps a negative index."""
    is_deterministic = (self.is_cuda or self.is_xpu) and torch.are_deterministic_algorithms_enabled()
    return _index_along(self, dim, index, wraps=is_deterministic or self.is_sparse)


@rule("gather", "scatter_add", **_ALONG_OPTIONS, depends_on_determinism=True)
def _summed_along(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Ranges:
    """An integer sum is the same in any order, so torch 2.14 keeps the ordinary kernel for it. Older ones may not."""
    if self.is_floating_point() or self.is_complex() or _SUMS_INTEGERS_BY_INDEX_PUT:
        return _written_along(self, dim, index)
    return _along(self, dim, index)


@rule("gather", "scatter", "scatter_reduce", **_ALONG_OPTIONS, depends_on_determinism=True)
def _scattered_along(
    self: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None, *, include_self: bool = True, **_: Any
) -> Ranges:
    """A scalar source always takes the ordinary kernel, and include_self=False begins by scattering a scalar."""
    if isinstance(src, Tensor) and include_self:
        if reduce is None:
            return _written_along(self, dim, index)
        if reduce in ("add", "sum", "mean"):
            return _summed_along(self, dim, index)
    return _along(self, dim, index)


# Other indexing


@rule("indexing", "index", "index_put", "_index_put_impl", list_arg=1)
def _subscripts(self: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any) -> Ranges:
    """In `x[:, mask, index]`, the indices are None, a mask that covers as many dimensions as it has, and an index."""
    ranges: list[RangeCheck] = []
    masks = []
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype in _MASK_TYPES:
            masks.append(index)
            dim += index.dim()
        elif _is_zero(index.numel()):
            return ()
        else:
            ranges += _indices(kinds.INDEX, index, self.shape[dim], wraps=True)
            dim += 1
    # If a mask selects nothing, the indices are broadcast to nothing too and are never used. Zeros then stand for them.
    for mask in masks:
        for check in ranges:
            check.array = check.array * mask.any().to(check.array.device)
    return () if _is_zero(self.numel()) else ranges


@rule("indexing", "take", "put")
def _flat_indices(self: Tensor, index: Tensor, *_: Any, **__: Any) -> Ranges:
    return () if _is_zero(self.numel()) else _indices(kinds.FLAT_INDEX, index, self.numel(), wraps=True)


@rule("indexing", "masked_scatter")
def _mask_count(self: Tensor, mask: Tensor, source: Tensor, **_: Any) -> Ranges:
    if mask.dtype != torch.bool:
        return ()
    selected = torch.broadcast_tensors(mask, self)[0].sum()
    return [RangeCheck(kinds.MASK_COUNT, selected, 0, source.numel())]


@rule("indexing", "max_unpool2d", "max_unpool3d", reshaped=True)
def _pool_indices(self: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any) -> Ranges:
    return _indices(kinds.POOL_INDEX, indices, math.prod(output_size))


@rule("indexing", "repeat_interleave.Tensor", "repeat_interleave.Tensor_out")
def _repeats(repeats: Tensor, *, output_size: int | None = None, **_: Any) -> Ranges:
    if repeats.dtype not in _INDEX_TYPES or _is_zero(repeats.numel()):
        return ()
    ranges = [RangeCheck(kinds.REPEAT, repeats, 0, _INT64_MAX)]
    if output_size is not None:
        ranges.append(RangeCheck(kinds.REPEAT_SUM, repeats.sum(), output_size, output_size))
    return ranges
