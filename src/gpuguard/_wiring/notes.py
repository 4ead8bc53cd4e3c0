"""The guard that adds a note to the errors that get through. What writes the note is imported at the first error."""

from .._explain.explanation import Explanation
from .._findings.error_hooks import ExplainGuard
from . import checks
from .row import Host, row


# Even with explain=False, it is needed to deliver asynchronous findings.
@row("explain", lambda s: True, "explain=False")
def explain(host: Host) -> ExplainGuard:
    def handle(error: BaseException) -> str:
        # The polling thread may be importing its diagnosis, so that is finished first. pytest parses what is
        # imported, and on Python 3.11 two threads that parse at once can get a SystemError.
        if shared := host.existing(checks.shared_state):
            shared.async_findings.poll()
        from .._findings.torchrun import claim_root_cause
        from .write_note import write_note

        note = write_note(host, guard, error)
        claim_root_cause()  # The journal does so at exit too, but by then torchrun may have killed this rank.
        return note

    guard = ExplainGuard(handle)
    return guard


ROWS = (explain,)


def annotate(host: Host, error: BaseException | None) -> None:
    """Add gpuguard's note to an error that is about to be shown."""
    guard = host.started(explain)
    if guard:
        guard.annotate(error)


def explain_error_or_log(host: Host, error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Do the work of `gpuguard.explain`."""
    from .._diagnose.notes import advise

    return advise.explain_error_or_log(error_or_text, host)
