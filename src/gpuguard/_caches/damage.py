"""The kinds of damage that a killed job or a full disk leaves in a cache, and how to test a file for each."""

import json
import re
import shlex
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._signals import ignoring
from . import paths

_LONGEST_COMMAND = 1000
#: What a message says in place of a command that is not fit to paste.
BY_HAND = "by hand, as its path does not fit in a command. `gpuguard doctor --json` has the whole path."


def _elf_is_whole(file: Path) -> bool:
    """Return True if an ELF file reaches the end of its tables of segments and sections, which come last."""
    with file.open("rb") as stream:
        header = stream.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at = struct.unpack_from("<QQ", header, 32)
    segment_size, segments, section_size, sections = struct.unpack_from("<HHHH", header, 54)
    end = max(segments_at + segment_size * segments, sections_at + section_size * sections)
    return bool(end <= file.stat().st_size)


def _library_is_whole(file: Path) -> bool:
    """Return True if a shared library is whole. Outside Linux, only an empty one is recognised as damaged."""
    return _elf_is_whole(file) if sys.platform == "linux" else file.stat().st_size > 0


def _kernel_is_whole(file: Path) -> bool:
    """Return True for a whole cubin, or for PTX that has its version line and closes every brace that it opens."""
    if _elf_is_whole(file):
        return True
    text = file.read_bytes()
    return not text.startswith(b"\x7fELF") and b".version" in text and text.count(b"{") == text.count(b"}") > 0


def _json_is_whole(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True


def _lock_is_harmless(lock: Path) -> bool:
    """Return True if a lock file cannot block the next build.

    Before torch 2.14 the file's existence is the lock, so one that a killed build left makes every later build wait
    for ever. Since then the file stays after every build, and is reported only if that build did not finish.
    """
    libraries = [file for file in lock.parent.iterdir() if file.suffix in (".so", ".pyd")]
    return paths.torch_version() >= (2, 14) and any(map(_library_is_whole, libraries))


class Kind(NamedTuple):
    """A kind of damage."""

    description: str
    is_whole: Callable[[Path], bool]
    #: Lower-case pieces of the errors that this damage can cause.
    symptoms: tuple[str, ...] = ()


KERNEL = Kind(
    "truncated kernel",
    _kernel_is_whole,
    ("kernel image is invalid", "invalid_image", "driver error: invalid argument", "ptx jit compilation"),
)
LIBRARY = Kind(
    "broken library",
    _library_is_whole,
    ("file too short", "invalid elf header", "elf load command", "cannot read file data", "valid win32"),
)
METADATA = Kind("truncated kernel", _json_is_whole, ("jsondecodeerror", "unicodedecodeerror"))
HEADERS = METADATA._replace(description="truncated header cache")
TUNING = METADATA._replace(description="truncated autotuning result")
LOCK = Kind("leftover build lock, unless a build is running", _lock_is_harmless)


class Rule(NamedTuple):
    """Says where a library keeps one type of file, and what can be wrong with it."""

    #: A regular expression for the file's whole path below the cache's folder, with `/` as the separator.
    pattern: str
    kind: Kind
    #: A further test that the library wrote the file, for names that a user could have chosen too.
    is_from_library: Callable[[Path], bool] = lambda file: True
    #: Returns everything that must be removed for the library to build the file again.
    to_remove: Callable[[Path], list[Path]] = lambda file: [file]

    def finds_damage(self, file: Path) -> bool:
        """Return True if the library wrote this file, and it is not whole."""
        with ignoring(OSError):  # The file may be gone, or belong to another user.
            is_plain_file = file.is_file() and not file.is_symlink()
            return is_plain_file and self.is_from_library(file) and not self.kind.is_whole(file)
        return False

    def removal_command(self, file: Path) -> str | None:
        """Return the shell command that removes a damaged file, or None if there is none that is fit to paste."""
        targets = map(str, self.to_remove(file))
        if sys.platform == "win32":
            command = f"Remove-Item -LiteralPath {', '.join(map(_quote_for_powershell, targets))}"
        else:
            command = f"rm -- {shlex.join(targets)}"
        # A command cannot be shortened as other text is, because it would then name another file.
        return command if command.isprintable() and len(command) <= _LONGEST_COMMAND else None


def _quote_for_powershell(path: str) -> str:
    """Quote a path. PowerShell also ends a string at a typographic quote, so those are doubled too."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", path) + "'"
