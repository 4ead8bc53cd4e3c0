"""The temp folder, which every compiler needs."""

import os
import tempfile

from .. import paths as places
from .. import probe
from ..cache import Cache
from ..paths import TEMP_VARIABLES, WINDOWS

_LONGEST = 68  # DataLoader workers put sockets there, whose whole path must fit in about 104 bytes


def _is_short(path: str) -> bool:
    return len(os.fsencode(path)) <= _LONGEST


class Temp(Cache):
    name, depends_on, packages = "temp", TEMP_VARIABLES, ("torch", "triton", "cupy")
    needs_ascii, holds_others = WINDOWS, True
    # Inductor's default follows the temp folder, and loads libraries from there.
    wishes = () if WINDOWS else (lambda path: _is_short(path) and not probe.exec_problem(path), _is_short)

    def defaults(self) -> list[str]:
        """Python moves on from a full folder to the next, but compilers stay with the first that exists."""
        named = [os.environ.get(name, "") for name in TEMP_VARIABLES]
        return [next(filter(os.path.isdir, (*named, "/tmp")), None) or places.python_temp()]

    def is_users_choice(self, folder: str) -> bool:
        return not WINDOWS and folder in map(os.environ.get, TEMP_VARIABLES)  # Windows sets these itself

    def problem_of(self, folder: str) -> str | None:
        if WINDOWS and not folder.isascii() and places.installed("cupy"):
            return f"NVRTC cannot open files in {folder}, whose name is not ASCII"
        return probe.write_problem(folder)

    def move(self, path: str) -> None:
        os.environ.update(dict.fromkeys(TEMP_VARIABLES if WINDOWS else ["TMPDIR"], path))
        chosen = tempfile.tempdir and os.fsdecode(tempfile.tempdir)
        if chosen and (probe.write_problem(chosen) or (WINDOWS and not chosen.isascii())):
            tempfile.tempdir = path
