"""The guard that checks the indices of CuPy's arrays."""

from .._guard import Guard
from . import checks
from .row import Host, row


@row("cupy_indexing", lambda s: "cupy" in s.checks, "'cupy' is not among the checks", "cupy")
def cupy_indexing(host: Host) -> Guard:
    from .._checks.cupy.guard import CupyIndexingGuard

    return CupyIndexingGuard(host.shared(checks.shared_state))


ROWS = (cupy_indexing,)


def state_of_group(host: Host) -> str:
    """Return what `status()` says of the `cupy` group."""
    is_wanted = host.settings and cupy_indexing.is_wanted(host.settings)
    return "checked" if is_wanted and not host.could_not_start(cupy_indexing) else "off"
