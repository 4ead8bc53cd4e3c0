"""Recognises the files that a killed job or a full disk leaves half written in a cache.

A cache's variable may name a folder that also holds the user's files, as in `TRITON_CACHE_DIR=$SCRATCH`. So a suffix
proves nothing: `.ptx` is also a format for point clouds. A file is judged only if its library would have written a
file of that name at that place.
"""

import re
import shlex
import struct
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from .._signals import ignoring

_LONGEST_COMMAND = 1000
#: What a message says in place of a command that is not fit to paste.
BY_HAND = "by hand, as its path does not fit in a command. `gpuguard doctor --json` has the whole path."


class Kind(NamedTuple):
    """A kind of damage."""

    description: str
    #: Lower-case pieces of the errors that this damage can cause.
    symptoms: tuple[str, ...] = ()


_JSON_ERRORS = ("jsondecodeerror", "unicodedecodeerror")
TRUNCATED_KERNEL = Kind(
    "truncated kernel",
    ("kernel image is invalid", "invalid_image", "driver error: invalid argument", "ptx jit compilation"),
)
TRUNCATED_METADATA = Kind("truncated kernel", _JSON_ERRORS)
TRUNCATED_HEADERS = Kind("truncated header cache", _JSON_ERRORS)
TRUNCATED_TUNING = Kind("truncated autotuning result", _JSON_ERRORS)
BROKEN_LIBRARY = Kind(
    "broken library",
    ("file too short", "invalid elf header", "elf load command", "cannot read file data", "valid win32"),
)


class Rule(NamedTuple):
    """Says where a library keeps one type of file, and how to tell whether such a file is whole."""

    #: A regular expression for the file's whole path below the cache's folder, with `/` as the separator.
    pattern: str
    is_whole: Callable[[Path], bool]
    kind: Kind
    #: A further test that the library wrote the file, for names that a user could have chosen too.
    is_from_library: Callable[[Path], bool] = lambda file: True
    #: Returns everything that must be removed for the library to build the file again.
    to_remove: Callable[[Path], list[Path]] = lambda file: [file]

    def finds_damage(self, file: Path) -> bool:
        """Return True if the library wrote this file, and it is not whole."""
        with ignoring(OSError):  # The file may be gone, or belong to another user.
            return not file.is_symlink() and self.is_from_library(file) and not self.is_whole(file)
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


def rule_for(rules: Iterable[Rule], file: Path, folder: str) -> Rule | None:
    """Return the first rule whose pattern matches the file's path below the folder."""
    if not file.is_relative_to(folder):
        return None
    relative = file.relative_to(folder).as_posix()
    return next((rule for rule in rules if re.fullmatch(rule.pattern, relative)), None)


def below(prefix: str, rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Return the rules for a cache that another cache keeps in a subfolder. The prefix must have no capturing group."""
    return tuple(rule._replace(pattern=f"{prefix}(?:{rule.pattern})") for rule in rules)


def elf_is_whole(file: Path) -> bool:
    """Return True if an ELF file reaches the end of its tables of segments and sections, which come last."""
    with file.open("rb") as stream:
        header = stream.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at = struct.unpack_from("<QQ", header, 32)
    segment_size, segments, section_size, sections = struct.unpack_from("<HHHH", header, 54)
    end = max(segments_at + segment_size * segments, sections_at + section_size * sections)
    return bool(end <= file.stat().st_size)


def library_is_whole(file: Path) -> bool:
    """Return True if a shared library is whole. Outside Linux, only an empty one is recognised as damaged."""
    return elf_is_whole(file) if sys.platform == "linux" else file.stat().st_size > 0


def ptx_is_whole(file: Path) -> bool:
    """Return True if PTX has its version line, and closes every brace that it opens."""
    text = file.read_bytes()
    return b".version" in text and text.count(b"{") == text.count(b"}") > 0


def json_is_whole(file: Path) -> bool:
    """Return True if the file can be parsed as JSON."""
    import json

    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True
