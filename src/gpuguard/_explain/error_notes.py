"""The notes that gpuguard adds to the program's own errors. Their types say what has been done about an error."""

import contextlib
import sys


class Note(str):
    """A note that explains an error. Pickled, it is a plain string, so the error opens without gpuguard."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class FindingNote(Note):
    """A note whose writer has put the error in the journal, so that nothing else needs to."""


def add_note(error: BaseException, note: Note) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # A frozen dataclass takes no note.
        BaseException.add_note(error, note)


def has_note(error: BaseException, kind: type[Note] = Note) -> bool:
    notes = vars(error).get("__notes__")
    return isinstance(notes, list) and any(isinstance(note, kind) for note in notes)


def uncaught_error() -> BaseException | None:
    """Return the error that ends the program. One that the program, a console or pytest has caught does not."""
    error = getattr(sys, "last_value", None)  # Python sets this just before it shows an uncaught error.
    traceback = error.__traceback__ if isinstance(error, BaseException) else None
    return error if traceback and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1") else None
