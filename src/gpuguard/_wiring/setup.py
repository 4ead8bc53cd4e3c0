"""The guards that prevent a failure of the set-up, and have no findings."""

from typing import TYPE_CHECKING

from .._guard import Guard
from .row import Host, engine, row

if TYPE_CHECKING:
    from .._caches.repair import CachesGuard


@row("launch_blocking", lambda s: s.launch_blocking, "launch_blocking=False")
def launch_blocking(host: Host) -> Guard:
    from .._cuda.blocking import BlockingGuard

    return BlockingGuard()


@row("caches", lambda s: s.caches, "caches=False")
def caches(host: Host) -> "CachesGuard":
    from .._caches.repair import CachesGuard

    return CachesGuard()


@row("cupy", lambda s: "cupy" in s.caches, "'cupy' is not among the caches")
def cupy_fixes(host: Host) -> Guard:
    from .._caches.repair import CupyGuard

    return CupyGuard()


@row("context", lambda s: s.context, "context=False", "torch")
def context(host: Host) -> Guard:
    from .._cuda.context import ContextGuard

    return ContextGuard(host.shared(engine))


ROWS = (launch_blocking, caches, cupy_fixes, context)
