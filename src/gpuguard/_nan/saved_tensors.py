"""Reads what an autograd node has saved for backward, without running an unpack hook.

An unpack hook is the program's code. A checkpoint's would run part of the model again, and one that offloads to disk
may work only once.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._signals import pass_on_signal
from .._torch.private.autograd import RAW_SAVED_PREFIX, SAVED_PREFIX
from .._torch.private.dynamo import hidden_from_dynamo
from .._torch.private.graph import AFTER_RECOMPUTE, checkpoint_frame, checkpoint_handles, custom_function_of
from .finiteness import is_plain
from .graph_nodes import Node, has_constant_operand, is_parameter, op_name
from .saved_hooks import may_be_packed

#: torch's record of one call of a non-reentrant checkpoint.
Checkpoint = Any

#: They take data in an argument for which their node has no edge.
_TAKE_IDS = ("embedding", "nll_loss", "ctc_loss", "gather", "multi_margin_loss", "binary_cross_entropy")
_NODES_AT_EACH_END = 8
#: Enough for a batch of 128 images, if the loss has no labels to recognise it by.
_MOST_DATA_VALUES = 1 << 25


@dataclass
class Saved:
    """What one node has saved."""

    #: By the name of the operator's argument. Those of a list are called `indices[0]` and so on.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: False if some were packed by a hook, or have been freed.
    is_complete: bool = True
    #: The checkpoint that will recompute the missing ones during backward.
    checkpoint: Checkpoint = None


def saved_option(node: Node, name: str) -> Any:
    """Return an argument that is not a tensor, such as `dim`, or None if the node did not save it."""
    if not has_saved_option(node, name):
        return None
    return _signed(getattr(node, SAVED_PREFIX + name))


def has_saved_option(node: Node, name: str) -> bool:
    return hasattr(type(node), SAVED_PREFIX + name) and not hasattr(type(node), RAW_SAVED_PREFIX + name)


def _signed(value: Any) -> Any:
    """Undo torch's reading of a negative integer, such as `dim=-1`, as a C unsigned long.

    That type has 64 bits on Linux and macOS, and 32 on Windows.
    """
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return ctypes.c_long(value).value if type(value) is int else value


@functools.cache
def _tensor_names(node_class: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(RAW_SAVED_PREFIX) for name in dir(node_class) if name.startswith(RAW_SAVED_PREFIX))


def read_saved(node: Node, *, recomputed: bool = False) -> Saved:
    """Return the node's saved tensors. With `recomputed`, its checkpoint has them ready, so they are included."""
    saved = Saved()
    function = custom_function_of(node)
    if getattr(function, "clear_saved_tensors_on_access", False):
        return Saved(is_complete=False)
    node_class: type = type(node)
    for name in _tensor_names(node_class) if function is None else ["tensors"]:
        try:
            raw = getattr(node, RAW_SAVED_PREFIX + name)
            slots = raw if type(raw) is tuple else [raw]
            packers = [checkpoint_frame(slot) for slot in slots if slot is not None and may_be_packed(slot)]
            if packers and (not recomputed or None in packers):
                saved.is_complete = False
                saved.checkpoint = packers[0]
                continue
            value = getattr(node, SAVED_PREFIX + name if function is None else "saved_tensors")
        except RuntimeError as error:  # It has been freed, or changed in place since.
            pass_on_signal(error)
            saved.is_complete = False
        else:
            items = {f"{name}[{i}]": item for i, item in enumerate(value)} if type(value) is tuple else {name: value}
            saved.tensors |= {label: item for label, item in items.items() if isinstance(item, Tensor)}
    return saved


def data_tensors(nodes: Sequence[Node], values_left: int = _MOST_DATA_VALUES) -> list[Tensor]:
    """Return tensors that the graph took from outside, such as labels, by which to recognise its batch."""
    takers = [node for node in nodes if has_constant_operand(node) or op_name(node).startswith(_TAKE_IDS)]
    # Targets come at the end of the forward pass, and inputs at its start.
    ends = dict.fromkeys([*takers[:_NODES_AT_EACH_END], *takers[-_NODES_AT_EACH_END:]])
    saved = (tensor for node in ends for tensor in read_saved(node).tensors.values() if is_plain(tensor))
    data = [tensor for tensor in saved if tensor.dim() and not tensor.requires_grad and not is_parameter(tensor)]
    chosen = []
    for tensor in sorted(data, key=Tensor.numel):
        values_left -= tensor.numel()
        if values_left >= 0 and tensor.numel():
            chosen.append(tensor)
    return chosen


def call_when_recomputed(checkpoint: Checkpoint, callback: Callable[[], None]) -> None:
    """Call back once backward has recomputed the checkpoint for its own needs, until `stop_calling` is called."""
    check = getattr(checkpoint, AFTER_RECOMPUTE)

    @hidden_from_dynamo
    def check_and_call_back(*args: Any, **kwargs: Any) -> None:
        stop_calling(checkpoint)
        check(*args, **kwargs)
        # Reading a recomputed tensor marks it as used, and backward has yet to use it.
        originals = [(handles, handles.copy()) for handles in checkpoint_handles(checkpoint)]
        try:
            callback()
        finally:
            for handles, original in originals:
                handles.update(original)

    setattr(checkpoint, AFTER_RECOMPUTE, check_and_call_back)


def stop_calling(checkpoint: Checkpoint) -> None:
    checkpoint.__dict__.pop(AFTER_RECOMPUTE, None)
