"""The guard that checks the indices of CuPy's arrays."""

import functools
from typing import TYPE_CHECKING

from .._errors import OutOfRangeError
from .._guard import Guard
from . import checks
from .row import Host, row

if TYPE_CHECKING:
    from .._findings.out_of_range import OutOfRangeFinding


def _make_error(host: Host, finding: "OutOfRangeFinding") -> OutOfRangeError:
    """Return the error with its hint. It is an IndexError too, as NumPy's is."""
    from .._findings import outcomes

    reporter = host.shared(checks.shared_state).reporter
    return reporter.error(reporter.diagnose(finding), outcomes.NOT_RUN_ON_GPU, index_error=True)


@row("cupy_indexing", lambda s: "cupy" in s.checks, "'cupy' is not among the checks", "cupy")
def cupy_indexing(host: Host) -> Guard:
    from .._checks.cupy.guard import CupyIndexingGuard

    return CupyIndexingGuard(host.shared(checks.kernel_guard), functools.partial(_make_error, host))


ROWS = (cupy_indexing,)


def state_of_group(host: Host) -> str:
    """Return what `status()` says of the `cupy` group."""
    is_wanted = host.settings and cupy_indexing.is_wanted(host.settings)
    return "checked" if is_wanted and not host.could_not_start(cupy_indexing) else "off"
