"""Advice that depends on what the process has already done, so that a note never asks for that again."""

from collections.abc import Callable

from ..._settings import CACHES
from ..error_evidence import Evidence

DRIVER_LIBRARY = r"libcuda\.so|-lcuda\b|nvcuda\.dll"
FIND_THE_DRIVER = (
    "That one comes with the NVIDIA driver. Check nvidia-smi, and that the container has --gpus all. If only "
    "libcuda.so.1 exists, link libcuda.so to it."
)


def cache_remedy(cure: str, otherwise: str, cache: str | None = None) -> Callable[[Evidence], str]:
    """Return the advice on a failure that the caches guard prevents.

    Args:
        cure: What `install()` does about it, as a clause.
        otherwise: What the user can do without gpuguard's help.
        cache: The cache's name in the `caches` setting, if only one can have this failure.
    """

    def advice(evidence: Evidence) -> str:
        settings = evidence.settings
        if settings is None:
            return f"Call gpuguard.install() before the other imports: {cure}. If that does not help, {otherwise}."
        if not set(settings.caches).issuperset([cache] if cache else CACHES):
            return f'The `caches` setting leaves some caches out. With caches="all", {cure}. Or else, {otherwise}.'
        return f"gpuguard's cache repairs were on, and did not prevent this. So {otherwise}."

    return advice


def bind_the_context(evidence: Evidence) -> str:
    """Return the advice for a thread that has no CUDA context."""
    own_thread = "In a thread of your own, call gpuguard.bind_context(device) first."
    if evidence.settings and evidence.settings.context:
        return f"gpuguard binds a context on autograd's thread, so this was probably another one. {own_thread}"
    cure = "context=True" if evidence.settings else "gpuguard.install()"
    return f"{cure} prevents it on autograd's thread. {own_thread}"
