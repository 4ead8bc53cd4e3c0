"""The guard that records what DataLoaders deliver."""

from typing import TYPE_CHECKING

from .row import Host, row

if TYPE_CHECKING:
    from .._record.recorder import Recorder


@row(
    "samples",
    lambda s: s.samples and (s.checked or s.watch or s.nan != "off"),
    "samples=False, or nothing is checked",
    "torch",
)
def recorder(host: Host) -> "Recorder":
    from .._record.recorder import Recorder

    return Recorder()


ROWS = (recorder,)
