"""Describes tensors to the fused kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._findings.kinds import KINDS
from .._kernel import layout
from .._kernel.layout import Description, Operand
from .._signals import pass_on_signal
from .call import Ranges

_ELEMENT_TYPES = {getattr(torch, name): element for name, element in layout.ELEMENT_TYPES.items()}


@functools.lru_cache(maxsize=1024)
def _describe(kind_number: int, dtype: torch.dtype, shape: Sequence[int], *rest: Any) -> Description | None:
    element = _ELEMENT_TYPES.get(dtype)
    if element is None or len(shape) > layout.MAX_RANK:
        return None
    return layout.describe(KINDS[kind_number].test, kind_number, element, shape, *rest)


def operands_of(ranges: Ranges, device: int, copy_dtypes: Sequence[torch.dtype] = ()) -> list[Operand] | None:
    """Return an operand for each array that is not empty, or None if the kernel cannot read them all on this device.

    With `copy_dtypes`, the caller fills in the copies' addresses.
    """
    operands = []
    for index, check in enumerate(ranges):
        tensor = check.array
        try:
            address = tensor.data_ptr()
            strides = None if tensor.is_contiguous() else tensor.stride()
            shape = tensor.shape if strides or check.shape is None else check.shape
        except RuntimeError as error:  # It is sparse or nested.
            pass_on_signal(error)
            return None
        copy_width = copy_dtypes[index].itemsize if copy_dtypes else 0
        description = _describe(
            check.kind.number, tensor.dtype, shape, strides, check.low, check.high, check.ignored, copy_width
        )
        if description is None or tensor.get_device() != device:
            return None
        if description.blocks:
            if not address or address % description.element_width:
                return None
            operands.append(Operand(address, 0, description))
    return operands if len(operands) <= layout.MAX_OPERANDS else None
