"""Shows a dataset's own `classes`, and finds the folders among them that are no class."""

from collections.abc import Sequence

from ..._text import printable

_MOST_NAMES = 8
_LONGEST_NAME = 40
# ImageFolder makes a class of every subfolder, and so of those that other programs leave behind.
_FOLDERS_OF_OTHER_PROGRAMS = {
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "lost+found",
    "System Volume Information",
}


def quote(names: Sequence[str]) -> str:
    """Return the names in quotes, as one printable line. A long list loses its middle."""
    half = _MOST_NAMES // 2
    if len(names) > _MOST_NAMES:
        return f"{quote(names[:half])}, ..., {quote(names[-half:])}"
    return ", ".join(f"'{printable(name, _LONGEST_NAME)}'" for name in names)


def describe_classes(classes: Sequence[str]) -> str:
    """Return a sentence that shows the dataset's classes."""
    noun = "name" if len(classes) == 1 else "names"
    return f"dataset.classes has {len(classes):,} {noun}: {quote(classes)}."


def stray_folders(classes: Sequence[str]) -> list[str]:
    """Return the names that are those of hidden folders, such as .ipynb_checkpoints, or of other programs' folders."""
    # "." and ".NET" are real classes. So are ".jpg" and ".png", in a dataset where most names are like that.
    hidden = [name for name in classes if name.startswith(".") and name[1:].lower().islower() and not name.isupper()]
    if 2 * len(hidden) > len(classes):
        hidden = []
    strays = _FOLDERS_OF_OTHER_PROGRAMS.union(hidden)
    return [name for name in classes if name in strays]


def advise_on_stray_folders(classes: Sequence[str]) -> str | None:
    """Return what to do about the first folder that is no class, or None if there is none."""
    strays = stray_folders(classes)
    if not strays:
        return None
    return (
        f"{describe_classes(classes)} {quote(strays[:1])} is a folder that is no class, but it takes up a label. "
        "Move it out of the dataset's folder, and build the dataset again."
    )
