"""The guard that reads the loss."""

from typing import TYPE_CHECKING, Any

from .record import recorder
from .row import Host, engine, row

if TYPE_CHECKING:
    from .._findings.non_finite import NonFiniteFinding
    from .._nan.nan_guard import NanGuard


@row("nan", lambda s: s.nan != "off", "nan='off'", "torch")
def nan(host: Host) -> "NanGuard":
    from .._nan.nan_guard import NanGuard
    from .checks import shared_state

    return NanGuard(host.shared(engine), lambda: host.active(recorder), host.shared(shared_state).loss_sync.take)


def find_origin(host: Host, tensor: Any) -> "NonFiniteFinding | None":
    """Return where the NaN or the infinity in a tensor of the running forward pass began."""
    guard = host.active(nan)
    return guard.find_origin(tensor) if guard else None


def note_for(host: Host, error: BaseException) -> str | None:
    """Return a note that says where the NaN began which an error of torch's complains of."""
    return None


ROWS = (nan,)
