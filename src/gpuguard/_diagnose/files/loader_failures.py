"""Puts the samples that a failed DataLoader had been asked for into a note on its error, and into a finding."""

from torch.utils.data import get_worker_info

from ..._explain.error_notes import FindingNote, Note, add_note, has_note
from ..._explain.markers import SAW
from ..._findings.finding import Finding
from ..._findings.journal import journal
from ..._record.failures import Cause, Failure
from ..._record.sampler_indices import list_indices
from ..._signals import comes_from_signal_handler
from ..._text import printable
from ..._torch.unobserved import runs_unobserved
from .files import describe_dataset, find_file

_READING = "while the DataLoader read"
#: For each cause, the start of its finding and the words that lead up to the samples.
_WORDS = {
    Cause.READ: ("{error} was raised", _READING),
    Cause.READ_IN_WORKER: ("{error} was raised", _READING),
    Cause.DEATH: ("A DataLoader lost a worker", "while the worker had yet to deliver"),
    Cause.TIMEOUT: ("A DataLoader timed out", "while the loop waited for"),
    Cause.INTERRUPT: ("", "while the loop waited for"),
}
_ADVICE = "gpuguard.audit lists all the samples of a dataset that cannot be read."
_MOST_WITH_FILES = 8
_AUDIT = "gpuguard._datasets.scan"


@runs_unobserved
def explain_failure(failure: Failure) -> None:
    error, cause, dataset, length, indices = failure
    if cause is Cause.READ_IN_WORKER:
        indices = _named_by_worker(error, indices)
    # A limit of `skip_bad` is no one sample's fault, and gpuguard's other errors have their findings.
    if not indices or None in indices or type(error).__module__.partition(".")[0] == "gpuguard":
        return
    headline, when = _WORDS[cause]
    is_read = when is _READING
    if type(dataset).__module__ == _AUDIT:
        if is_read:
            return
        dataset = None  # The indices are those of the user's dataset, but this is only what reads it.
    is_certain = is_read and len(indices) == 1
    with_files = indices if is_certain or (not is_read and len(indices) <= _MOST_WITH_FILES) else []
    files = [file for index in with_files if (file := find_file(dataset, index, every_file=True, length=length))]
    samples = _describe(indices, "; ".join(file.text for file in files), is_read)
    note = f"{SAW}this happen {when} {samples}"
    # A worker leaves its errors to the training process, and a loader inside a dataset has reported its own.
    is_not_ours = get_worker_info() is not None or has_note(error, FindingNote) or comes_from_signal_handler(error)
    if cause is Cause.INTERRUPT or (cause is Cause.READ and is_not_ours):
        _add_once(error, Note(note))
        return

    finding = Finding(
        kind="error",
        outcome="raised",
        # The error's own text is left out, since it may quote the sample.
        message=f"{headline.format(error=printable(type(error).__name__))} {when} {samples}",
        sample=indices[0] if is_certain else None,
        source=files[0].path if is_certain and files else None,
        dataset=describe_dataset(dataset, length),
        candidates=None if is_certain else tuple(indices),
    )
    journal.add(finding, key=(finding.message, finding.dataset))
    # A worker's own note is already in the text of the error.
    _add_once(error, FindingNote(_ADVICE if cause is Cause.READ_IN_WORKER else note))


def _named_by_worker(error: BaseException, indices: list[int]) -> list[int]:
    """Return the indices in a worker's note. Only the text of its traceback reaches the training process."""
    texts = [text for text in (*error.args[:1], vars(error).get("message")) if isinstance(text, str)]
    _, found, samples = "".join(texts).rpartition(f"{SAW}this happen {_READING} ")
    if not found:
        return []
    return [index for index in indices if samples.startswith(f"dataset[{index}]")][:1] or indices


def _describe(indices: list[int], files: str, is_read: bool) -> str:
    if len(indices) == 1:
        return f"dataset[{indices[0]}]" + (f", {files}" if files else "")
    if is_read:
        return f"these indices together: {list_indices(indices)}. gpuguard.audit can tell which of them fails."
    return f"these indices of the dataset: {list_indices(indices)}" + (f" ({files})" if files else "")


def _add_once(error: BaseException, note: Note) -> None:
    """One exception object may be raised again and again, and torch raises a worker's death a second time."""
    for holder in (error.__cause__, error):
        notes = vars(holder).get("__notes__") if holder is not None else None
        if type(notes) is list and note in notes:
            notes.remove(note)
    add_note(error, note)
