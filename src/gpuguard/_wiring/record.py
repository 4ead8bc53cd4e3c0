"""The guard that records what DataLoaders deliver."""

from typing import TYPE_CHECKING

from .row import Host, row

if TYPE_CHECKING:
    from .._record.failures import Failure
    from .._record.recorder import Recorder


def explain_loader_failure(failure: "Failure") -> None:
    from .._diagnose.files.loader_failures import explain_failure

    explain_failure(failure)


@row(
    "samples",
    lambda s: s.samples and (s.checked or s.watch or s.nan != "off"),
    "samples=False, or nothing is checked",
    "torch",
)
def recorder(host: Host) -> "Recorder":
    from .._record.recorder import Recorder

    return Recorder(explain_loader_failure)


ROWS = (recorder,)
