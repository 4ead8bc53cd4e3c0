"""Recognises what a killed job leaves in a cache."""

import contextlib
import json
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Rule(NamedTuple):
    pattern: str
    is_whole: Callable[[Path], bool]
    damage: str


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
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


KERNEL = "truncated kernel"
COMPILED = (
    Rule("*.cubin", elf_is_whole, KERNEL),
    Rule("*.ptx", ptx_is_whole, KERNEL),
    Rule("*.so", library_is_whole, "broken library"),
    Rule("*.pyd", library_is_whole, "broken library"),
)


def damage_in(rules: tuple[Rule, ...], path: Path) -> str | None:
    for rule in rules:
        if path.match(rule.pattern):
            with contextlib.suppress(OSError):  # gone, or another user's
                return None if rule.is_whole(path) else rule.damage
    return None
