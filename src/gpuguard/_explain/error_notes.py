"""The notes that gpuguard adds to the program's own errors. Their types say what has been done about an error."""

import contextlib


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
