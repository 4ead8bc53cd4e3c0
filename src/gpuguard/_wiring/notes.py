"""The row of the guard that adds a note to an error. What writes the note asks the other guards, and is loaded late."""

from .._findings.error_hooks import ExplainGuard
from .guards import shared_state
from .row import Host, row


# Even with explain=False, it is needed to deliver asynchronous findings.
@row("explain", lambda s: True, "explain=False")
def explain(host: Host) -> ExplainGuard:
    def handle(error: BaseException) -> str:
        # The polling thread may be importing its diagnosis, so that is finished first. pytest parses what is
        # imported, and on Python 3.11 two threads that parse at once can get a SystemError.
        if shared := host.existing(shared_state):
            shared.async_findings.poll()
        from .._findings.torchrun import claim_root_cause
        from .write_note import write_note

        note = write_note(host, guard, error)
        claim_root_cause()  # The journal does so at exit too, but by then torchrun may have killed this rank.
        return note

    guard = ExplainGuard(handle)
    return guard
