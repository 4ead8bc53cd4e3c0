"""Recognises the files that a killed job or a full disk leaves half written in a cache.

A cache's variable may name a folder that also holds the user's files, as in `TRITON_CACHE_DIR=$SCRATCH`. So a suffix
proves nothing: `.ptx` is also a format for point clouds. A file is judged only if its library would have written a
file of that name at that place. A healthy job needs none of this, which is why it is not in the libraries' own files.
"""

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
# An entry of Triton's is a folder that is named after a SHA-256 hash.
# Older releases spell it in hexadecimal or base 64.
_TRITON_KEY = "[A-Z2-7]{52}"
ANY_TRITON_KEY = rf"(?:{_TRITON_KEY}|[0-9a-f]{{64}}|[\w-]{{43}})"
# A file of Inductor's is named after the hash of its source.
# Its folder has two letters of such a hash, or under AOTInductor all.
INDUCTOR_KEY = "c[a-z2-7]{51}"
_INDUCTOR_FOLDER = f"(?:[a-z2-7]{{2}}|{INDUCTOR_KEY})"
# A Warp module's folder and its files have the same name. The folder lies below one for Warp's version.
_WARP_MODULE = r"(?:[^/]+/)?(wp_[^/]+_[0-9a-f]{7})/\1"
_NINJA_START = [b"ninja_required_version", b"=", b"1.3", b"cxx", b"="]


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


class Kind(NamedTuple):
    """A kind of damage."""

    description: str
    is_whole: Callable[[Path], bool]
    #: Lower-case pieces of the errors that this damage can cause.
    symptoms: tuple[str, ...] = ()


_KERNEL = Kind(
    "truncated kernel",
    _kernel_is_whole,
    ("kernel image is invalid", "invalid_image", "driver error: invalid argument", "ptx jit compilation"),
)
LIBRARY = Kind(
    "broken library",
    _library_is_whole,
    ("file too short", "invalid elf header", "elf load command", "cannot read file data", "valid win32"),
)
_METADATA = Kind("truncated kernel", _json_is_whole, ("jsondecodeerror", "unicodedecodeerror"))
_HEADERS = _METADATA._replace(description="truncated header cache")
_TUNING = _METADATA._replace(description="truncated autotuning result")
# A pickle ends with its STOP opcode. Loading it instead would run its code.
_PICKLE = Kind("truncated kernel", lambda file: file.read_bytes().endswith(b"."), ("eoferror", "unpicklingerror"))
# Before torch 2.14 the file's existence is the lock, so one that a killed build left makes every later build wait for
# ever. Since then it does no harm.
_LOCK = Kind("leftover build lock, unless a build is running", lambda lock: paths.torch_version() >= (2, 14))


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


def _group_file(file: Path) -> Path:
    """Return the file in which Triton lists all the files of this kernel."""
    return file.with_name(f"__grp__{file.stem.removeprefix('__grp__')}.json")


def _is_in_a_group(file: Path) -> bool:
    """Return True if the file is part of a finished entry. Triton writes the group file last."""
    return _group_file(file).is_file()


def _with_its_group(file: Path) -> list[Path]:
    """Triton fails on a group that lacks one of its files. Without the group file, it compiles the kernel again."""
    return sorted({file, _group_file(file)})


def _is_in_a_build_folder(file: Path) -> bool:
    """Return True if the build.ninja beside the file begins as torch's does, and not as CMake's or Meson's."""
    with file.with_name("build.ninja").open("rb") as ninja:
        return ninja.read(64).split()[: len(_NINJA_START)] == _NINJA_START


def _below(prefix: str, *rules: Rule) -> tuple[Rule, ...]:
    """Return the rules for a cache that another cache keeps in a subfolder. The prefix must have no capturing group."""
    return tuple(rule._replace(pattern=f"{prefix}(?:{rule.pattern})") for rule in rules)


_TRITON = (
    Rule(rf"{_TRITON_KEY}/[^/]+\.autotune\.json", _TUNING),
    Rule(rf"{ANY_TRITON_KEY}/[^/]+\.json", _METADATA, _is_in_a_group, _with_its_group),
    Rule(rf"{ANY_TRITON_KEY}/[^/]+\.(cubin|ptx)", _KERNEL, _is_in_a_group, _with_its_group),
    Rule(rf"({_TRITON_KEY}/[^/]+|{ANY_TRITON_KEY}/(__triton_launcher|cuda_utils|hip_utils)[^/]*)\.(so|pyd)", LIBRARY),
)
_INDUCTOR = (
    Rule(rf"{_INDUCTOR_FOLDER}/{INDUCTOR_KEY}(\.\w+)?\.(so|pyd)", LIBRARY),
    Rule(rf"{_INDUCTOR_FOLDER}/{INDUCTOR_KEY}\.cubin", _KERNEL),
    Rule(rf"{_INDUCTOR_FOLDER}/({INDUCTOR_KEY}|[0-9a-f]{{64}})\.best_config", _TUNING),
    *_below(r"triton/(?:\d+/)?", *_TRITON),
)
#: The rules for the files that each cache's library writes, by the cache's name.
LAYOUTS: dict[str, tuple[Rule, ...]] = {
    # CuPy tests its own kernels, and compiles a truncated one again.
    "cupy": (
        Rule(r"jitify_[^/]+_[0-9a-f]{32,}\.json", _HEADERS),
        Rule(r"cupy_callback_[0-9a-f]{32,}\.[^/]*so", LIBRARY),
    ),
    "flashinfer": (Rule(r".+/cached_ops/([^/]+)/\1\.so", LIBRARY), Rule(r"cubins/[0-9a-f]{40}/.+\.cubin", _KERNEL)),
    "inductor": _INDUCTOR,
    "numba": (Rule(r".+-\w+\.py3\w+\.(nbi|\d+\.nbc)", _PICKLE),),
    "tilelang": _below(
        "(?:.+/kernels/)?[0-9a-f]{64}/",
        Rule(r"(kernel_lib|launcher_lib|executable)\.so", LIBRARY),
        Rule(r"kernel\.cubin", _KERNEL),
    ),
    # Each extension has a folder of its own name. A rebuild in the same process adds _v1, _v2 and so on to the library.
    "torch_extensions": (
        Rule("[^/]+/lock", _LOCK, _is_in_a_build_folder),
        Rule(r"([^/]+?)(_v\d+)?/\1(_v\d+)*\.(so|pyd)", LIBRARY, _is_in_a_build_folder),
    ),
    # The name ends with the source's length and hash. A file that is still being written has _tmp_PID after those.
    # torch does not check that its write succeeded.
    "torch_kernels": (Rule(r"[^/]+_arch[^/]+_nvrtc[\d.]+_(sass|ptx)(_[0-9a-f]+)+", _KERNEL),),
    "triton": _TRITON,
    "vllm": _below("torch_compile_cache/(?:.+/)?", *_INDUCTOR, *_TRITON),
    "warp": (Rule(rf"{_WARP_MODULE}\.meta", _METADATA), Rule(rf"{_WARP_MODULE}\.sm\w+\.cubin", _KERNEL)),
}


def rule_for(cache_name: str, file: Path, folder: str) -> Rule | None:
    """Return the first rule whose pattern matches the path of a file that lies below this folder of the cache."""
    relative = file.relative_to(folder).as_posix()
    return next((rule for rule in LAYOUTS.get(cache_name, ()) if re.fullmatch(rule.pattern, relative)), None)
