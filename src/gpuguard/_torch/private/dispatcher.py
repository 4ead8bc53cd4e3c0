"""torch's private names for its dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C  # Its stubs leave many of these out.

#: One overload of an operator. Its `name()` is qualified, as in `aten::scatter_.value`.
Operator = torch._ops.OpOverload
DispatchKey = _C.DispatchKey
DispatchKeySet = _C.DispatchKeySet
all_operator_names = _C._dispatch_get_all_op_names
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
keys_after = _C._dispatch_keyset_full_after
#: Makes a set of dispatch keys hashable. torch 2.4 has no `raw_repr`.
keyset_identity = getattr(DispatchKeySet, "raw_repr", repr)
# torch.library.Library would unregister its kernels at exit, while other threads may still be calling them.
dispatch_library = _C._dispatch_library
FALLTHROUGH = torch.library.fallthrough_kernel
#: Whether `existing_kernel` works, which it does from torch 2.9.
CAN_HOLD_KERNELS = hasattr(torch.library, "get_kernel")
#: Whether a Scalar argument of 2**63 or more can reach a Python kernel. Older versions raise an overflow error.
PASSES_LARGE_SCALARS = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 9)

#: The module that defines the chunked linear_cross_entropy in torch 2.13 and later, and its operators. torch imports it
#: at their first use, and importing it takes longer than the rest of `install()`.
CHUNKED_LOSS_MODULE = "torch.nn.modules.linear_cross_entropy"
CHUNKED_LOSS_OPERATORS = (
    "torch_nn::_linear_cross_entropy_batch_chunked",
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction",
)


def find_operator(qualified_name: str) -> Operator:
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")  # type: ignore[no-any-return]


def argument_names(op: Any) -> list[str]:
    """Return the names of an operator overload's arguments."""
    return [argument.name for argument in op._schema.arguments]


def takes_scalar(op: Any) -> bool:
    """Return whether an operator overload has an argument of the type Scalar."""
    return any(isinstance(argument.type, _C.NumberType) for argument in op._schema.arguments)


def redispatcher(op: Any) -> Callable[..., Any]:
    """Return `op.redispatch` without its Python frame, which would add a tenth to a hook's cost."""
    return getattr(op._handle, "redispatch_boxed", None) or op.redispatch  # type: ignore[no-any-return]


def existing_kernel(op: Any, dispatch_key: Any) -> Callable[..., Any]:
    """Return the kernel that is registered now. It takes the dispatch keys first, and outlives its registration."""
    return torch.library.get_kernel(op, dispatch_key).call_boxed


def name_of_next_key(keys: Any) -> str:
    """Return the name of the key to which a call with these dispatch keys would go, such as "CUDA"."""
    return keys.highestPriorityTypeId().name  # type: ignore[no-any-return]
