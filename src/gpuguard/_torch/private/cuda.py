"""torch's private names for CUDA. Only a CUDA build has them, so each is looked up when it is needed."""

from collections.abc import Callable

import torch

_RAW_STREAM = "_cuda_getCurrentRawStream"


def has_primary_context(device: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(device))  # type: ignore[attr-defined]


def raw_stream_getter() -> Callable[[int], int]:
    """Return a function from a device to its current stream. `current_stream().cuda_stream` takes 50 times as long."""
    return getattr(torch._C, _RAW_STREAM)  # type: ignore[no-any-return]


def when_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)
