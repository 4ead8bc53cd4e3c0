"""The guard that reads the loss."""

import functools
from typing import TYPE_CHECKING, Any

from .._explain.markers import PREFIX
from .record import recorder
from .row import Host, engine, row

if TYPE_CHECKING:
    from .._diagnose.nan.reporter import NanReporter
    from .._findings.non_finite import NonFiniteFinding
    from .._nan.nan_guard import NanGuard


@row("nan", lambda s: s.nan != "off", "nan='off'", "torch")
def nan(host: Host) -> "NanGuard":
    from .._nan.nan_guard import NanGuard

    return NanGuard(host.shared(engine), functools.partial(_make_reporter, host))


def _make_reporter(host: Host, guard: "NanGuard") -> "NanReporter":
    from .._diagnose.nan.reporter import NanReporter

    record = host.active(recorder)
    return NanReporter(guard, record.deliveries() if record else [])


def find_origin(host: Host, tensor: Any, subject: str = "it", *, needs_graph: bool = True) -> "NonFiniteFinding | None":
    """Return where the NaN or the infinity in a tensor of the running forward pass began."""
    guard = host.active(nan)
    if guard:
        with guard.contain_internal_errors():
            return _make_reporter(host, guard).find_origin(tensor, subject, needs_graph=needs_graph)
    return None


def note_for(host: Host, error: BaseException) -> str | None:
    """Return a note that says where the NaN began which one of torch's distributions has refused."""
    guard = host.active(nan)
    if guard and type(error) is ValueError:
        from .._diagnose.nan.distributions import refused_by_distribution

        with guard.contain_internal_errors():
            refused = refused_by_distribution(error)
            finding = refused and find_origin(host, *refused, needs_graph=False)  # A rollout has none.
            return PREFIX + finding.text() if finding else None
    return None


ROWS = (nan,)
