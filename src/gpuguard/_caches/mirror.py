"""Builds a writable folder that shows the files of a read-only one, through symbolic links."""

import contextlib
import os
from itertools import islice
from pathlib import Path

# flashinfer-cubin holds 16,000 files, nearly all in three folders. A link for each would make install() slow on NFS,
# and would count against the user's quota of files.
_MOST_LINKS_PER_FOLDER = 256


def mirror(source: str, destination: str) -> None:
    """Recreate the source's folders in the destination, with a link to each file.

    A very large subfolder gets one link as a whole, and so stays read-only. What is in the destination already is
    kept, so several ranks may do this at once, and a later run completes what a killed one began.
    """
    os.makedirs(destination, exist_ok=True)
    for entry in _first_entries(source, None):
        if entry.name.endswith(".lock"):  # A link to another user's lock file could not be opened for writing.
            continue
        link = os.path.join(destination, entry.name)
        holds_destination = Path(destination).is_relative_to(entry.path)
        if entry.is_dir(follow_symlinks=False) and _is_small(entry.path) and not holds_destination:
            mirror(entry.path, link)
        else:
            with contextlib.suppress(FileExistsError):
                os.symlink(entry.path, link)


def _is_small(folder: str) -> bool:
    return len(_first_entries(folder, _MOST_LINKS_PER_FOLDER + 1)) <= _MOST_LINKS_PER_FOLDER


def _first_entries(folder: str, count: int | None) -> list[os.DirEntry[str]]:
    """Return up to `count` of a folder's entries, or all of them for None. A folder that cannot be read has none."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, count))
    return []
