"""Looks at the gradients of a backward pass whose loss is finite, and notes which derivative made a bad one.

A hook on every operation would triple a host-bound step, so as a rule only the risky ones get one. A hook leaves sums
on the device, and adds no sync. They are read only if a parameter's gradient turns out bad.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._cuda.devices import syncs_allowed
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import creation_number, norms_of
from .._torch.ranks import is_one_of_several
from .._torch.unobserved import runs_unobserved
from .finiteness import FLOATS, Level, RowSums, is_plain, level_of, row_sums_of
from .graph_nodes import Node, dtype_of, is_leaf, is_parameter, latest_first, leaves_of, op_name, own_parameter, walk
from .losses import Loss
from .op_kinds import STOPS_GRADIENTS, is_collective, risky_nodes
from .saved_tensors import data_tensors

if TYPE_CHECKING:
    from .nan_guard import NanGuard

#: They are copied before a backward pass that is probably healthy.
_MOST_DATA_VALUES = 1 << 18
#: The sums of every traced gradient are kept until backward has ended, so each must be small.
_MOST_SUMS = 4096


class BadGradients(NamedTuple):
    loss: Loss
    #: The graph's operations, latest first.
    nodes: list[Node]
    #: For each operation at fault, the node of the operand whose gradient it spoiled, and that gradient.
    culprits: dict[Node, tuple[Node, RowSums | None]]
    #: Copies on the CPU of tensors that the graph took from outside.
    data: list[Tensor]
    #: GradScaler's scale, if it has collapsed.
    scale: float | None
    #: Whether a bad gradient was seen in this rank's own backward pass, before any was averaged with other ranks'.
    is_own: bool


class GradientCheck:
    """The check of one backward pass. Make it before the engine runs, and call `after_backward` afterwards."""

    @runs_unobserved
    def __init__(self, loss: Tensor, step: int, guard: "NanGuard", scale: float | None) -> None:
        self._step = step
        self._guard = guard
        self._scale = scale
        self._device = loss.device
        self._nodes = dict.fromkeys(walk(loss.grad_fn))
        #: For each hooked operation that has run, the gradients that it was given, and those that it gave on.
        self._given: dict[Node, list[RowSums | None]] = {}
        self._passed_on: dict[Node, list[RowSums | None]] = {}
        traced = set(self._nodes) if scale is not None or guard.history.lacks_culprit else self._usual_nodes()
        # Nearly any bad gradient flows on to the first operation, which so tells the rank at fault from the others.
        self._first = min(self._nodes, key=creation_number) if is_one_of_several() else None
        if self._first is not None:
            traced.add(self._first)
        self._hooks = [node.register_hook(functools.partial(self._note, node)) for node in traced]
        # Backward frees the tensors by which the batch is recognised. We must not hold those themselves, because CUDA
        # graph trees require each to die when it did in their recording.
        data = data_tensors(latest_first(self._nodes), _MOST_DATA_VALUES) if traced else []
        self._data = [tensor.clone() for tensor in data]

    def _usual_nodes(self) -> set[Node]:
        """Return the risky operations, and those that may stop their bad gradient, as relu does in x.relu().sqrt()."""
        risky = risky_nodes(self._nodes)
        on_the_way = self._follow(list(risky), lambda node, _: node in risky or own_parameter(node) is None)
        return risky | {node for node in on_the_way if op_name(node) in STOPS_GRADIENTS}

    @hidden_from_dynamo
    @runs_unobserved
    def _note(self, node: Node, passed_on: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        with self._guard.contain_internal_errors():
            self._given[node] = [None if grad is None else row_sums_of(grad, 1) for grad in given]
            self._passed_on[node] = [None if grad is None else row_sums_of(grad, _MOST_SUMS) for grad in passed_on]

    @runs_unobserved
    def after_backward(self, backward_error: BaseException | None) -> None:
        """Report any bad gradient, unless a scaler is there to expect them."""
        for hook in self._hooks:
            hook.remove()
        self._guard.history.lacks_culprit = False
        if backward_error is not None:
            return
        all_leaves = leaves_of(self._nodes)
        with syncs_allowed(self._device):
            # An input may need a gradient that nobody uses, as it does for the sake of a reentrant checkpoint.
            leaves = _with_bad_gradient(list(filter(is_parameter, all_leaves)) or all_leaves)
            if not leaves or (self._scale is None and self._may_use_float16(all_leaves)):
                return
            level = max(level_of(leaf.grad) or Level.FINITE for leaf in leaves if leaf.grad is not None)
            culprits = self._culprits(leaves)
            is_own = bool(culprits) or any(map(_is_bad, self._passed_on.get(self._first, ())))
            self._guard.history.lacks_culprit = not culprits
            data = [tensor.cpu() for tensor in self._data]
            bad = BadGradients(Loss(self._step, level), latest_first(self._nodes), culprits, data, self._scale, is_own)
            self._guard.make_diagnosis().report_gradients(bad)

    def _culprits(self, spoiled: Sequence[Tensor]) -> dict[Node, tuple[Node, RowSums | None]]:
        """Return the operations that were given finite gradients, and whose bad ones reached one of these leaves."""
        ids = set(map(id, spoiled))
        culprits = {}
        for node, passed_on in self._passed_on.items():
            bad = [(edge[0], sums) for edge, sums in zip(node.next_functions, passed_on, strict=True) if _is_bad(sums)]
            if bad and not any(map(_is_bad, self._given[node])) and not is_collective(node):
                reached = self._follow([node], self._may_pass_on_bad)
                if any(is_leaf(other) and id(other.variable) in ids for other in reached):
                    culprits[node] = bad[0]
        return culprits

    def _may_pass_on_bad(self, node: Node, position: int) -> bool:
        return node not in self._passed_on or _is_bad(self._passed_on[node][position])

    def _follow(self, starts: list[Node], may_pass: Callable[[Node, int], bool]) -> Iterator[Node]:
        """Yield the operations and leaves that a gradient gets to from the starts, the nearest first."""
        seen = {None, *starts}
        for node in starts:
            for position, (source, _) in enumerate(node.next_functions if node in self._nodes else ()):
                if source not in seen and may_pass(node, position):
                    seen.add(source)
                    starts.append(source)
                    yield source

    def _may_use_float16(self, leaves: Sequence[Tensor]) -> bool:
        """Return True if some gradient may be float16. Then a scaler that is not torch's may expect overflows."""
        casts = [dtype_of(node) for node in self._nodes if op_name(node) == "to_copy"]
        return None in casts or torch.float16 in (*casts, *(leaf.dtype for leaf in leaves))


def _with_bad_gradient(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Return the leaves whose gradient is not finite. FSDP's gradients cannot be read, and are left out.

    If all are finite, this takes one sync for each GPU and dtype.
    """
    groups = defaultdict(list)
    for leaf in leaves:
        gradient = leaf.grad
        if type(gradient) is Tensor and gradient.dtype in FLOATS and gradient.layout == torch.strided:
            groups[gradient.device, gradient.dtype].append(gradient)
    if all(math.isfinite(torch.stack(norms_of(gradients)).sum().item()) for gradients in groups.values()):
        return []
    # A norm may overflow where no single value does.
    return [leaf for leaf in leaves if leaf.grad is not None and is_plain(leaf.grad) and level_of(leaf.grad)]


def _is_bad(sums: RowSums | None) -> bool:
    return sums is not None and bool(level_of(sums.values))
