"""Explains a failure with all that is known: the catalogue's words, this process's facts and the call to paste."""

import io

from ..._explain import exceptions, log_files
from ..._explain.explanation import Explanation
from ..._explain.render import render
from ..._explain.selection import Selection
from .install_call import rerun_advice
from .process import SessionView, gather_facts


def explain_selection(selection: Selection, session: SessionView | None = None) -> Explanation | None:
    """Explain the selected failure, if there is one. Pass the session only if this process raised it."""
    failure = selection.failure
    if failure is None:
        return None
    if session:
        failure.evidence.process = gather_facts(session, failure.entry)
    rerun = failure.entry.rerun
    advice = rerun_advice(session, rerun(failure.evidence), failure.evidence) if rerun else ""
    return render(failure, selection, advice)


def explain_error_or_log(error_or_text: BaseException | str | bytes, session: SessionView) -> Explanation | None:
    """Do the work of `gpuguard.explain`. A log may come from any process, so the session is not used for one."""
    if isinstance(error_or_text, BaseException):
        return explain_selection(Selection(exceptions.find_failure(error_or_text)), session)
    if isinstance(error_or_text, str):
        return explain_selection(log_files.read_text(iter([error_or_text.removeprefix("\ufeff")])))
    if isinstance(error_or_text, bytes):
        return explain_selection(log_files.read_file(io.BufferedReader(io.BytesIO(error_or_text))))
    raise TypeError(f"explain takes an exception or a log's text, not {type(error_or_text).__name__}.")
