"""Triton's kernels, and the shared libraries that launch them."""

import os
import sys
from pathlib import Path

from .. import damage, paths
from ..cache import Cache
from ..damage import Rule

# An entry is a folder that is named after a SHA-256 hash. Older releases spell it in hexadecimal or base 64.
_KEY = "[A-Z2-7]{52}"
_ANY_KEY = rf"(?:{_KEY}|[0-9a-f]{{64}}|[\w-]{{43}})"
_GROUP = "__grp__"


def _group_file(file: Path) -> Path:
    """Return the file in which Triton lists all the files of this kernel."""
    return file.with_name(f"{_GROUP}{file.stem.removeprefix(_GROUP)}.json")


def _is_in_a_group(file: Path) -> bool:
    """Return True if the file is part of a finished entry. Triton writes the group file last."""
    return _group_file(file).is_file()


def _whole_entry(file: Path) -> list[Path]:
    """Return the entry's folder, because Triton fails on an entry that lacks one of its files.

    If the folder holds anything that is not Triton's, return only the file and its group file. Without the group
    file, Triton compiles the kernel again.
    """
    group = _group_file(file)
    kernel = file.stem.removeprefix(_GROUP)
    suffixes = "json cubin ptx llir ttgir ttir source glir sass hsaco amdgcn".split()
    own_names = {group.name, *(f"{kernel}.{suffix}" for suffix in suffixes)}
    if all(path.name in own_names and path.is_file() for path in file.parent.glob("*")):
        return [file.parent]
    return sorted({file, group})


#: Inductor and vLLM keep Triton's entries inside their own caches too.
LAYOUT = (
    Rule(rf"{_KEY}/[^/]+\.autotune\.json", damage.json_is_whole, damage.TRUNCATED_TUNING),
    Rule(rf"{_ANY_KEY}/[^/]+\.json", damage.json_is_whole, damage.TRUNCATED_METADATA, _is_in_a_group, _whole_entry),
    Rule(rf"{_ANY_KEY}/[^/]+\.cubin", damage.elf_is_whole, damage.TRUNCATED_KERNEL, _is_in_a_group, _whole_entry),
    Rule(rf"{_ANY_KEY}/[^/]+\.ptx", damage.ptx_is_whole, damage.TRUNCATED_KERNEL, _is_in_a_group, _whole_entry),
    Rule(
        rf"({_KEY}/[^/]+|{_ANY_KEY}/(__triton_launcher|cuda_utils|hip_utils)[^/]*)\.(so|pyd)",
        damage.library_is_whole,
        damage.BROKEN_LIBRARY,
    ),
)


def _assigned_folder() -> str | None:
    """Return what the program has assigned to `triton.knobs.cache.dir`, which overrides the variable."""
    knobs = getattr(sys.modules.get("triton.knobs"), "cache", None)
    return vars(knobs).get("dir") if knobs else None


class Triton(Cache):
    name = "triton"
    variable = "TRITON_CACHE_DIR"
    depends_on = ("TRITON_HOME",)
    packages = ("triton",)
    fragments = (".triton", "triton/runtime/", "triton/compiler/")
    layout = LAYOUT
    needs_exec = True
    writes_in_subfolders = False

    def default_folders(self) -> list[str]:
        return [os.path.join(paths.literal_variable("TRITON_HOME") or paths.home(), ".triton", "cache")]

    def configured_folder(self) -> str:
        return _assigned_folder() or super().configured_folder()

    def move(self, path: str) -> None:
        super().move(path)
        if _assigned_folder():
            sys.modules["triton.knobs"].cache.dir = path
