"""The temp folder. It is no cache, but every compiler needs it, and it breaks in the same ways."""

import os
import tempfile

from ..._text import printable
from .. import paths, probe
from ..cache import Cache
from ..paths import TEMP_VARIABLES, WINDOWS

# DataLoader workers put Unix sockets below the temp folder, and a socket's whole path must fit in about 104 bytes.
_LONGEST_PATH_BYTES = 68


def _is_short(path: str) -> bool:
    return len(os.fsencode(path)) <= _LONGEST_PATH_BYTES


def _is_short_and_allows_exec(path: str) -> bool:
    """Return True if the folder also suits Inductor, whose default cache lies in it and holds shared libraries."""
    return _is_short(path) and probe.allows_exec(path)


class Temp(Cache):
    name = "temp"
    packages = ("torch", "triton", "cupy")
    preferences = () if WINDOWS else (_is_short_and_allows_exec, _is_short)
    needs_ascii = WINDOWS
    shares_folder = True

    def default_folders(self) -> list[str]:
        """Return the first temp folder that exists. Compilers use that one, while Python passes over a full one."""
        candidates = [*(os.environ.get(name, "") for name in TEMP_VARIABLES), "/tmp"]
        return [next(filter(os.path.isdir, candidates), None) or paths.python_temp()]

    def is_users_choice(self, folder: str) -> bool:
        # Windows sets these variables by itself.
        return not WINDOWS and folder in map(os.environ.get, TEMP_VARIABLES)

    def problem_with(self, folder: str) -> str | None:
        # CuPy hands NVRTC its source as a file in this folder: https://github.com/cupy/cupy/issues/2100
        if WINDOWS and not folder.isascii() and paths.is_installed("cupy"):
            return f"NVRTC cannot open files in {printable(folder)}, whose name is not ASCII"
        return probe.write_problem(folder)

    def move(self, path: str) -> None:
        """Set the variables, and replace the folder that `tempfile` remembers if that one is broken too."""
        os.environ.update(dict.fromkeys(TEMP_VARIABLES if WINDOWS else ["TMPDIR"], path))
        if tempfile.tempdir:
            remembered = os.fsdecode(tempfile.tempdir)
            if probe.write_problem(remembered) or (WINDOWS and not remembered.isascii()):
                tempfile.tempdir = path
