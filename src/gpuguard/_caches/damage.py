"""Recognises what a killed job leaves in a cache. For `gpuguard doctor`: it reads whole caches."""

import contextlib
import hashlib
import json
import struct
import sys
from collections.abc import Callable
from pathlib import Path

from . import places

_SHA1_DIGITS = 40


def _elf_is_whole(path: Path) -> bool:
    """The tables of segments and sections come last in the file."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at, *sizes = struct.unpack_from("<QQ6xHHHH", header, 32)
    ends = segments_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3]
    return bool(max(ends) <= path.stat().st_size)


def _library_is_whole(path: Path) -> bool:
    return _elf_is_whole(path) if sys.platform == "linux" else path.stat().st_size > 0


def _ptx_is_whole(path: Path) -> bool:
    text = path.read_bytes()
    return b".version" in text and text.count(b"{") == text.count(b"}") > 0


def _json_is_whole(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def _cupy_kernel_is_whole(path: Path) -> bool:
    data = path.read_bytes()
    return data[:_SHA1_DIGITS] == hashlib.sha1(data[_SHA1_DIGITS:], usedforsecurity=False).hexdigest().encode()


def _torch_kernel_is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        is_elf = file.read(4) == b"\x7fELF"
    return _elf_is_whole(path) if is_elf else _ptx_is_whole(path)


def _lock_is_harmless(path: Path) -> bool:
    """Before torch 2.14, the file's existence is the lock. Since then it stays after every build."""
    built = any(file.suffix in (".so", ".pyd") and _library_is_whole(file) for file in path.parent.iterdir())
    return built and places.torch_version() >= (2, 14)


#: The cache or None for any, a pattern for the file's name, its test, and the damage if it fails.
_TESTS: tuple[tuple[str | None, str, Callable[[Path], bool], str], ...] = (
    # The variable may name a folder that holds other files too.
    ("torch_kernels", "*_arch*_nvrtc*", _torch_kernel_is_whole, "truncated kernel"),
    ("torch_kernels", "torch/kernels/*", _torch_kernel_is_whole, "truncated kernel"),
    ("cupy", "*.cubin", _cupy_kernel_is_whole, "truncated kernel"),
    ("cupy", "jitify_*.json", _json_is_whole, "truncated header cache"),
    ("triton", "*.json", _json_is_whole, "truncated kernel"),
    ("torch_extensions", "lock", _lock_is_harmless, "leftover build lock, unless a build is running"),
    (None, "*.cubin", _elf_is_whole, "truncated kernel"),
    (None, "*.ptx", _ptx_is_whole, "truncated kernel"),
    (None, "*.so", _library_is_whole, "broken library"),
    (None, "*.pyd", _library_is_whole, "broken library"),
)


def damage_in(cache: str, path: Path) -> str | None:
    for name, pattern, is_whole, damage in _TESTS:
        if name in (cache, None) and path.match(pattern):
            with contextlib.suppress(OSError):  # gone, or another user's
                return None if is_whole(path) else damage
    return None
