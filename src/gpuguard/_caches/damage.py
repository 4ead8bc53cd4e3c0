"""Recognises what a killed job leaves in a cache."""

import contextlib
import os
import struct
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple


class Rule(NamedTuple):
    pattern: str
    is_whole: Callable[[Path], bool]
    damage: str
    #: Lower-case pieces of the errors that this damage can cause.
    symptoms: tuple[str, ...] = ()


def elf_is_whole(path: Path) -> bool:
    """The tables of segments and sections come last in the file."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at, *sizes = struct.unpack_from("<QQ6xHHHH", header, 32)
    ends = segments_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3]
    return bool(max(ends) <= path.stat().st_size)


def library_is_whole(path: Path) -> bool:
    return elf_is_whole(path) if sys.platform == "linux" else path.stat().st_size > 0


def ptx_is_whole(path: Path) -> bool:
    text = path.read_bytes()
    return b".version" in text and text.count(b"{") == text.count(b"}") > 0


def json_is_whole(path: Path) -> bool:
    import json

    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def _is_triton_entry(folder: Path) -> bool:
    return any(folder.glob("__grp__*.json"))


def _triton_json_is_whole(path: Path) -> bool:
    """Inductor and vLLM keep Triton's entries too. A cache's folder may also hold the user's own JSON."""
    return json_is_whole(path) or not _is_triton_entry(path.parent)


KERNEL, LIBRARY, _TUNING = "truncated kernel", "broken library", "truncated autotuning result"
BAD_JSON = ("jsondecodeerror", "unicodedecodeerror")
BAD_KERNEL = ("kernel image is invalid", "invalid_image", "driver error: invalid argument", "ptx jit compilation")
_BAD_LIBRARY = ("file too short", "invalid elf header", "elf load command", "cannot read file data", "valid win32")
COMPILED = (
    Rule("*.autotune.json", json_is_whole, _TUNING, BAD_JSON),
    Rule("*.best_config", json_is_whole, _TUNING, BAD_JSON),
    Rule("*.json", _triton_json_is_whole, KERNEL, BAD_JSON),
    Rule("*.cubin", elf_is_whole, KERNEL, BAD_KERNEL),
    Rule("*.ptx", ptx_is_whole, KERNEL, BAD_KERNEL),
    Rule("*.so", library_is_whole, LIBRARY, _BAD_LIBRARY),
    Rule("*.pyd", library_is_whole, LIBRARY, _BAD_LIBRARY),
)


def rule_for(rules: Iterable[Rule], path: Path) -> Rule | None:
    return next((rule for rule in rules if path.match(rule.pattern)), None)


def damage_in(rules: Iterable[Rule], path: Path) -> str | None:
    with contextlib.suppress(OSError):  # gone, or another user's
        if (rule := rule_for(rules, path)) and not rule.is_whole(path):
            return rule.damage
    return None


def removal(path: Path) -> str:
    """The command that removes a damaged file. Triton fails on an entry that lacks one, so there all must go."""
    import shlex

    whole_entry = _is_triton_entry(path.parent)
    text = str(path.parent if whole_entry else path)
    if sys.platform == "win32":
        quoted = "".join(2 * c if c in "'\u2018\u2019\u201a\u201b" else c for c in text)
        return f"Remove-Item {'-Recurse ' * whole_entry}-LiteralPath '{quoted}'"
    escaped = "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
    return f"rm {'-r ' * whole_entry}-- {shlex.quote(text) if text.isprintable() else escaped}"
