"""Recognises a loss that GradScaler has scaled, whose overflows are part of a correct program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .finiteness import is_plain
from .graph_nodes import Node, dtype_of, inputs_of, leaves_of, op_name
from .saved_tensors import read_saved

#: A model with huge gradients may need a scale somewhat below 1. At this one, float16 loses all ordinary gradients.
HOPELESS_SCALE = 2.0**-14
#: Reading the scale is one more copy from the GPU, and a scale takes 16 steps to fall from 65,536 to 1.
STEPS_BETWEEN_SCALE_READINGS = 16


def scale_of(loss: Tensor) -> Tensor | None:
    """Return the scale if the loss's last operation, or the one before a division, multiplied it by one."""
    node: Node = loss.grad_fn
    if op_name(node) == "div" and len(inputs_of(node)) == 1:  # by the number of steps to accumulate
        node = inputs_of(node)[0][0]
    if op_name(node) != "mul" or node.next_functions[1][0] is not None:
        return None
    factor = read_saved(node).tensors.get("other")
    # A Python number is saved as float64 or int64 on the CPU.
    if factor is None or factor.dtype != torch.float32 or factor.device != loss.device:
        return None
    return factor if factor.numel() == 1 and is_plain(factor) else None


def may_use_float16(nodes: Sequence[Node]) -> bool:
    """Return True if some gradient may be float16. Then a scaler, which need not be torch's, may expect overflows."""
    casts = (node for node in nodes if op_name(node) == "to_copy")
    if any(dtype_of(cast) in (torch.float16, None) for cast in casts):
        return True
    return any(leaf.dtype == torch.float16 for leaf in leaves_of(nodes))
