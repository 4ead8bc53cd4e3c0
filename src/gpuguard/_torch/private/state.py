"""torch's private names for the modes that a thread is in, and for a tensor's own state."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C  # Its stubs leave many of these out.

DisableTorchFunction = _C.DisableTorchFunction
without_dispatch_modes = _C._DisableTorchDispatch
without_autocast = _C._DisableAutocast
without_functorch = _C._DisableFuncTorch
functorch = _C._functorch
#: It returns -1 outside a backward pass.
backward_id = _C._current_graph_task_id
backward_uses_threads = _C._is_multithreading_enabled
count_graph_nodes = _C._autograd._get_sequence_nr
count_dispatch_modes = _C._len_torch_dispatch_stack
is_jit_tracing = _C._is_tracing
set_grad_enabled = _C._set_grad_enabled

#: The module of torch's pipeline stages, and their method that runs a backward pass only to learn its shapes.
PIPELINE_STAGE_MODULE = "torch.distributed.pipelining.stage"
PIPELINE_SHAPE_INFERENCE = "_backward_metadata_inference"


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return backward_id() != -1  # type: ignore[no-any-return]


def gradients_are_off() -> bool:
    """Return True under no_grad or inference_mode, but not merely for being inside an autograd.Function.

    A Function's forward turns off forward-mode gradients too, and no_grad does not.
    """
    return not torch.is_grad_enabled() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: Any) -> Any:
    """Return the tensor of which this one is a view, or None."""
    return tensor._base


def unwrap_mapped(tensor: Any) -> Any:
    """Return the plain tensor inside torch.func's wrappers, with each mapped dimension first, if there is one."""
    if not functorch.is_batchedtensor(tensor) and not functorch.is_gradtrackingtensor(tensor):
        return tensor if type(tensor) is torch.Tensor and not functorch.is_functorch_wrapped_tensor(tensor) else None
    inner = functorch.get_unwrapped(tensor)
    values = unwrap_mapped(inner)
    if values is None or not functorch.is_batchedtensor(tensor):
        return values
    outer_dims = values.dim() - inner.dim()
    return values.movedim(outer_dims + functorch.maybe_get_bdim(tensor), outer_dims)


def local_shard(tensor: Any) -> Any:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    if type(tensor).__name__ == "DTensor":
        return tensor._local_tensor
    return tensor


# Only a CUDA build has the names below, so each is looked up when it is needed.
_RAW_STREAM = "_cuda_getCurrentRawStream"


def has_primary_context(device: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(device))


def raw_stream_getter() -> Callable[[int], int]:
    """Return a function from a device to its current stream. `current_stream().cuda_stream` takes 50 times as long."""
    return getattr(torch._C, _RAW_STREAM)  # type: ignore[no-any-return]


def when_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)
