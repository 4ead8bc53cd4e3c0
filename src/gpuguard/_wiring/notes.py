"""The guard that adds a note to the errors that get through."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._explain.explanation import Explanation
from .._guard import Guard
from .._settings import Settings
from . import checks, nan
from .record import recorder
from .row import Host, row

if TYPE_CHECKING:
    from .._diagnose.notes.annotate import ExplainGuard


class _View:
    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def settings(self) -> Settings | None:
        return self._host.settings

    @property
    def chosen(self) -> Mapping[str, Any]:
        return self._host.chosen

    @property
    def in_scope(self) -> bool:
        return self._host.in_scope

    @property
    def guards(self) -> Mapping[str, Guard]:
        return self._host.guards

    def late_reports(self, context_lost: bool, brief: bool = False) -> list[tuple[str, bool]]:
        return checks.late_reports(self._host, context_lost, brief)


# Even with explain=False, it is needed to deliver asynchronous findings.
@row("explain", lambda s: True, "explain=False")
def explain(host: Host) -> "ExplainGuard":
    from .._diagnose.notes.annotate import ExplainGuard

    def damaged_entry(error: BaseException) -> str | None:
        from .._caches.damaged_entry import note

        return note(error)

    def find_lead() -> str | None:
        record = host.active(recorder)
        if record is None:
            return None
        from .._diagnose.lead import lead

        return lead.find_lead(record.batches())

    note_makers = [damaged_entry, functools.partial(checks.note_for, host), functools.partial(nan.note_for, host)]
    return ExplainGuard(_View(host), note_makers=note_makers, find_lead=find_lead)  # type: ignore[arg-type]


ROWS = (explain,)


def annotate(host: Host, error: BaseException | None) -> None:
    """Add gpuguard's note to an error that is about to be shown."""
    guard = host.started(explain)
    if guard:
        guard.annotate(error)


def explain_error_or_log(host: Host, error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Do the work of `gpuguard.explain`."""
    from .._diagnose.notes import advise

    return advise.explain_error_or_log(error_or_text, _View(host))
