"""The guard that checks the indices of CuPy's arrays."""

from .._guard import Guard
from .row import Host, Row

ROWS: tuple[Row[Guard], ...] = ()


def state_of_group(host: Host) -> str:
    """Return what `status()` says of the `cupy` group."""
    return "off"
