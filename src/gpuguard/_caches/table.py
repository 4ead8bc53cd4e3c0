"""One row a cache, and the examination that `install()` and `gpuguard doctor` share."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from .. import _state
from . import moves, places, probe
from .places import WINDOWS, installed


class Cache(NamedTuple):
    name: str
    variable: str | None
    in_use: Callable[[], bool]
    defaults: Callable[[], list[str]]
    #: Its name in the `caches` setting, if that is another.
    part_of: str | None = None
    #: The folder below the fallback's, if any.
    subfolder: Callable[[], str] = str
    #: A path that the program has set in code.
    assigned: Callable[[], str | None] = lambda: None
    needs_exec: bool = False
    needs_ascii: bool = False
    writes_inside_entries: bool = True
    #: The library dies at import unless the folder exists or can be made.
    made_at_import: bool = False
    moved: Callable[[str], None] = lambda path: None
    too_late: Callable[[], bool] = bool
    #: The variable and value that switch the cache off.
    off: tuple[str, str] | None = None


def _with_torch() -> bool:
    return installed("torch")


def _with_any() -> bool:
    return installed("torch", "triton", "cupy")


CACHES = (
    Cache(
        "torch_kernels",
        "PYTORCH_KERNEL_CACHE_PATH",
        _with_torch,
        places.torch_kernels,
        needs_ascii=WINDOWS,
        too_late=_state.torch_has_started_cuda,
        off=("USE_PYTORCH_KERNEL_CACHE", "0"),
    ),
    Cache(
        "inductor",
        "TORCHINDUCTOR_CACHE_DIR",
        _with_torch,
        places.inductor,
        needs_exec=True,
        made_at_import=True,
    ),
    Cache(
        "inductor_headers",
        None,
        lambda: places.torch_version() >= (2, 8) and not WINDOWS,
        places.inductor_headers,
        part_of="inductor",
        moved=moves.inductor_headers,
    ),
    Cache(
        "triton",
        "TRITON_CACHE_DIR",
        lambda: installed("triton"),
        places.triton,
        assigned=places.triton_assigned,
        needs_exec=True,
        writes_inside_entries=False,
        moved=moves.triton,
    ),
    Cache(
        "torch_extensions",
        "TORCH_EXTENSIONS_DIR",
        _with_torch,
        places.torch_extensions,
        subfolder=places.extension_tag,
        needs_exec=True,
    ),
    Cache(
        "cupy",
        "CUPY_CACHE_DIR",
        lambda: installed("cupy"),
        places.cupy,
        made_at_import=True,
        moved=moves.cupy,
        off=("CUPY_CACHE_IN_MEMORY", "1"),
    ),
    Cache(
        "cuda_driver",
        "CUDA_CACHE_PATH",
        _with_any,
        places.cuda_driver,
        too_late=moves.driver_has_started,
        off=("CUDA_CACHE_DISABLE", "1"),
    ),
    # Last, so that the caches inside a broken temp folder get stable places of their own.
    Cache("temp", None, _with_any, places.temp, needs_ascii=WINDOWS, moved=moves.temp),
)


class Condition(NamedTuple):
    path: str | None
    problem: str | None = None
    chosen_by_user: bool = False
    folders: tuple[str, ...] = ()  # CuPy has three


def tidy(value: str) -> str:
    """A variable's path as its author meant it. Env files and cmd.exe keep quotes, and nothing expands ~."""
    bare = value.strip()
    if not bare or WINDOWS or (bare[0] == bare[-1] and bare[0] in "'\""):
        value = bare.replace('"', "") if WINDOWS else bare[1:-1]
    value = os.path.expanduser(value)
    return os.path.normpath(value) if value and WINDOWS else value


def is_switched_off(cache: Cache) -> bool:
    return cache.off is not None and os.environ.get(cache.off[0]) == cache.off[1]


def needs_no_folder(cache: Cache) -> bool:
    return is_switched_off(cache) and not cache.made_at_import


def problem_of(cache: Cache, folder: str) -> str | None:
    if problem := probe.write_problem(folder, needs_exec=cache.needs_exec):
        return problem
    if cache.name != "temp":
        return probe.entry_problem(folder, writes_inside_entries=cache.writes_inside_entries)
    if cache.needs_ascii and not folder.isascii() and installed("cupy"):
        return f"NVRTC cannot open files in {folder}, whose name is not ASCII"
    return None


def _chosen(cache: Cache) -> str:
    return cache.assigned() or tidy(os.environ.get(cache.variable, "") if cache.variable else "")


def _is_users_choice(cache: Cache, folder: str) -> bool:
    if cache.name == "temp":  # Windows sets these itself
        return not WINDOWS and folder in map(os.environ.get, places.TEMP_VARIABLES)
    with contextlib.suppress(places.Nowhere):  # Inductor writes its default into its variable
        if cache.name == "inductor" and folder in cache.defaults():
            return False
    return bool(_chosen(cache))


def examine(cache: Cache) -> Condition:
    """Changes nothing."""
    if (chosen := _chosen(cache)).startswith("~"):
        return Condition(None, f"{cache.variable} is {chosen!r}, and that home folder is unknown", True)
    try:
        folders = tuple(map(os.path.abspath, [chosen] if chosen else cache.defaults()))
    except (places.Nowhere, OSError) as reason:
        return Condition(None, str(reason))
    for folder in folders:
        if problem := problem_of(cache, folder):
            return Condition(folder, problem, _is_users_choice(cache, folder), folders)
    return Condition(folders[0], None, bool(chosen), folders)


def awaits_creation(cache: Cache, condition: Condition) -> bool:
    """torch never creates the kernel folder that its variable names, nor a missing home."""
    if cache.name != "torch_kernels" or condition.problem or os.path.isdir(condition.path or ""):
        return False
    return condition.chosen_by_user or not os.path.isdir(places.torch_kernel_base())
