"""Which operators are checked, and which values each accepts.

A rule's function takes the operator's arguments and names the tensors that must lie in a range.
A condition that is no range (a row's sum, a mask's count) becomes one on a derived tensor, so it
needs no wait either. Rules also run on symbolic shapes, so they read no values.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import roles
from .._checks.roles import Role

#: Role, tensor, lowest and highest valid value, and one more valid value or None.
#: A plain tuple, because one is built for every check.
Operand = tuple[Role, Tensor, Any, Any, int | None]
Operands = Sequence[Operand]

_INDEX_TYPES = (torch.int64, torch.int32)
_MASK_TYPES = (torch.bool, torch.uint8)
_INT64_MAX = 2**63 - 1


def _is_zero(size: int) -> bool:
    return type(size) is int and size == 0  # comparing a symbolic size would add a guard


def _indices(role: Role, index: Tensor, size: int, *, wrap: bool = False) -> Operands:
    """Another dtype is torch's to refuse."""
    return [(role, index, -size if wrap else 0, size - 1, None)] if index.dtype in _INDEX_TYPES else ()


def _floats(role: Role, values: Tensor, high: float) -> list[Operand]:
    return [(role, values, 0, high, None)] if values.is_floating_point() else []


# Losses


def _class_targets(input: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int, **_: Any) -> Operands:
    dtype = target.dtype
    if dtype is not torch.int64 and dtype is not torch.uint8:
        return ()
    shape = input.shape
    return ((roles.TARGET, target, 0, shape[len(shape) > 1] - 1, ignore),)


def _chunked_targets(
    input: Tensor, linear_weight: Tensor, target: Tensor, bias: Any, weight: Any, *rest: Any
) -> Operands:
    ignore = rest[1] if isinstance(rest[0], str) else rest[0]  # one form takes a reduction first
    return [(roles.TARGET, target, 0, linear_weight.shape[0] - 1, ignore)] if target.dtype == torch.int64 else ()


def _one_hot(self: Tensor, dim: int, index: Tensor, value: Any) -> Operands:
    """On a GPU, one_hot is zeros(...).scatter_(-1, tensor.unsqueeze(-1), 1), with no check of its own."""
    if self.dtype == torch.int64 and dim == -1 and value == 1 and index.shape == (*self.shape[:-1], 1):
        return classes(index.squeeze(-1), self.shape[-1])
    return ()


def classes(tensor: Tensor, num_classes: int) -> Operands:
    return _indices(roles.CLASS, tensor, num_classes)


def _binary_targets(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Operands:
    return _floats(roles.PREDICTION, input, 1) + _floats(roles.SOFT_TARGET, target, 1)


def _margin_targets(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Operands:
    return _indices(roles.TARGET, target, input.shape[-1] if input.dim() else 1)


def _label_lists(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Operands:
    if target.dtype != torch.int64:
        return ()
    if not target.is_cpu:  # there any negative label ends a list, and nothing after it is read
        target = target.masked_fill((target < 0).cumsum(-1) > 0, -1)
    return [(roles.TARGET, target, -1, (input.shape[-1] if input.dim() else 1) - 1, None)]


def _ctc_targets(log_probs: Tensor, targets: Tensor, _: Any, lengths: Any, *__: Any, **___: Any) -> Operands:
    """Entries past the target lengths are padding, and may hold anything."""
    width, padded = targets.shape[-1], targets.dim() == 2
    if isinstance(lengths, Tensor) or (min(lengths) if padded else sum(lengths)) < width:
        lengths = torch.as_tensor(lengths, device=targets.device)
        ends = lengths.reshape(-1, 1) if padded else lengths.sum()
        targets = targets.masked_fill(torch.arange(width, device=targets.device) >= ends, 0)
    return _indices(roles.CTC_LABEL, targets, log_probs.shape[-1])


# Embeddings


def _ids(weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> Operands:
    rows, width = weight.shape
    return () if _is_zero(width) else _indices(roles.ID, ids, rows)


def _bag_offsets(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Operands:
    if offsets.dtype not in _INDEX_TYPES or _is_zero(ids.numel()):
        return ()
    falling = torch.where(offsets < torch.cat([offsets[:1], offsets[:-1]]), offsets, -1)
    return [
        (roles.OFFSET, offsets, 0, ids.numel(), None),
        (roles.FIRST_OFFSET, offsets[:1], 0, 0, None),
        (roles.FALLING_OFFSET, falling, -1, -1, None),
    ]


def _bags(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any, **__: Any) -> Operands:
    return () if _is_zero(offsets.numel()) else [*_ids(weight, ids), *_bag_offsets(weight, ids, offsets)]


# Sampling


def _weights(input: Tensor, *_: Any, **__: Any) -> Operands:
    if not input.is_floating_point() or _is_zero(input.numel()):
        return ()
    finite = _floats(roles.WEIGHT, input, torch.finfo(input.dtype).max)
    return [*finite, (roles.ROW_SUM, input.any(-1), 1, 1, None)]


def _probabilities(self: Tensor, p: Any = None, **_: Any) -> Operands:
    p = self if p is None else p
    return _floats(roles.PROBABILITY, p, 1) if isinstance(p, Tensor) and not _is_zero(self.numel()) else ()


def _rates(input: Tensor, *_: Any, **__: Any) -> Operands:
    return _floats(roles.RATE, input, math.inf)


# Indexing


def _along(self: Tensor, dim: int, index: Tensor, *_: Any, wrap: bool = False, **__: Any) -> Operands:
    size = self.shape[dim] if self.dim() else 1
    if _is_zero(self.numel()) and not _is_zero(size):  # nothing is read or written
        return ()
    return _indices(roles.INDEX, index, size, wrap=wrap or self.is_sparse)


def _along_wrapping(self: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Operands:
    return _along(self, dim, index, wrap=True)


def _subscripts(self: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any) -> Operands:
    operands: list[Operand] = []
    masks, dim, shape = [], 0, self.shape
    for index in indices:
        if index is not None and index.dtype in _MASK_TYPES:
            masks.append(index)
            dim += index.dim()
            continue
        if index is not None:
            if _is_zero(index.numel()):
                return ()
            operands += _indices(roles.INDEX, index, shape[dim], wrap=True)
        dim += 1
    for mask in masks:  # one that selects nothing broadcasts the indices away
        operands = [(role, index * mask.any().to(index.device), *rest) for role, index, *rest in operands]  # type: ignore[misc]
    return () if _is_zero(self.numel()) else operands


def _flat(self: Tensor, index: Tensor, *_: Any, **__: Any) -> Operands:
    return () if _is_zero(self.numel()) else _indices(roles.FLAT_INDEX, index, self.numel(), wrap=True)


def _mask_count(self: Tensor, mask: Tensor, source: Tensor, **_: Any) -> Operands:
    if mask.dtype != torch.bool:
        return ()
    return [(roles.MASK_COUNT, torch.broadcast_tensors(mask, self)[0].sum(), 0, source.numel(), None)]


def _pool_indices(self: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any) -> Operands:
    return _indices(roles.POOL_INDEX, indices, math.prod(output_size))


def _repeats(repeats: Tensor, *, output_size: int | None = None, **_: Any) -> Operands:
    if repeats.dtype not in _INDEX_TYPES or _is_zero(repeats.numel()):
        return ()
    operands: list[Operand] = [(roles.REPEAT, repeats, 0, _INT64_MAX, None)]
    if output_size is not None:
        operands.append((roles.REPEAT_SUM, repeats.sum(), output_size, output_size, None))
    return operands


class Rule(NamedTuple):
    group: str
    #: A name covers its in-place form and all overloads, unless it names an overload.
    operators: str
    operands: Callable[..., Operands]
    #: What torch on the CPU would let through, and so is checked before the operator runs.
    before_cpu: Callable[..., Operands] | None = None
    #: Whether torch's CUDA kernel asserts. If not, record mode waits too.
    asserts: bool = True
    #: Whether torch may have reshaped the user's tensor on the way here.
    reshaped: bool = False
    #: The operator that the same call of the user's goes on to, with values that are now known good.
    followed_by: str | None = None

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, before_cpu: bool = False) -> Operands:
        try:
            return ((before_cpu and self.before_cpu) or self.operands)(*args, **kwargs)
        except (IndexError, RuntimeError, ValueError):  # bad shapes or dimensions are torch's to report
            return ()


_CHUNKED = "torch_nn::_linear_cross_entropy_batch_chunked"

RULES = (
    Rule("losses", "nll_loss_forward", _class_targets, followed_by="gather"),
    Rule("losses", "nll_loss2d_forward", _class_targets, reshaped=True, followed_by="gather"),
    Rule("losses", f"{_CHUNKED} {_CHUNKED}_no_reduction", _chunked_targets),
    Rule("losses", "scatter_.value", _one_hot),
    Rule("losses", "binary_cross_entropy", _binary_targets),
    Rule("losses", "multi_margin_loss", _margin_targets),
    Rule("losses", "multilabel_margin_loss_forward", _label_lists, asserts=False),
    Rule(
        "losses",
        "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss",
        _ctc_targets,
        before_cpu=_ctc_targets,
        asserts=False,
        reshaped=True,
    ),
    Rule("embeddings", "embedding", _ids),
    Rule("embeddings", "embedding_renorm", _ids, reshaped=True, followed_by="embedding"),
    Rule("embeddings", "_embedding_bag _embedding_bag_forward_only", _bags, _bag_offsets, reshaped=True),
    Rule("sampling", "multinomial", _weights),
    Rule("sampling", "bernoulli.default bernoulli.out bernoulli.Tensor bernoulli.Tensor_out", _probabilities),
    Rule("sampling", "bernoulli_.Tensor", _probabilities),
    Rule("sampling", "poisson", _rates),
    Rule("indexing", "index index_put _index_put_impl", _subscripts),
    Rule("indexing", "gather scatter scatter_add scatter_reduce", _along),
    Rule("indexing", "index_select index_add index_copy index_reduce", _along),
    Rule("indexing", "index_fill", _along_wrapping),
    Rule("indexing", "take put", _flat),
    Rule("indexing", "masked_scatter", _mask_count),
    Rule("indexing", "max_unpool2d max_unpool3d", _pool_indices, reshaped=True),
    Rule(
        "indexing",
        "repeat_interleave.Tensor repeat_interleave.Tensor_out",
        _repeats,
        followed_by="index_select",
    ),
)
