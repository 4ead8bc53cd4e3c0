"""What a move takes beyond setting the variable, for libraries that read it only once."""

import os
import sys
import tempfile
from typing import Any

import wrapt

from .. import _state
from . import places, probe

_PRECOMPILE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"
_OFF_UNTIL_MOVED = "gpuguard"  # torch reads anything but 1 as off


def inductor_headers(path: str) -> None:
    """torch 2.8 and later keep these in the default folder, whatever the variable says."""

    def move(codecache: Any) -> None:
        try:
            codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = path, os.path.join(path, "locks")
            if os.environ.get(_PRECOMPILE) == _OFF_UNTIL_MOVED:
                codecache.config.cpp_cache_precompile_headers = True
        except AttributeError as error:
            _state.fail("caches", error, "Inductor will compile without precompiled headers.")

    # No variable can move them for a child process, so one without gpuguard does without them.
    if os.environ.get(_PRECOMPILE, "1") == "1":
        os.environ[_PRECOMPILE] = _OFF_UNTIL_MOVED
    wrapt.register_post_import_hook(move, "torch._inductor.codecache")


def triton(path: str) -> None:
    if places.triton_assigned():
        sys.modules["triton.knobs"].cache.dir = path


def cupy(path: str) -> None:
    """CuPy 14.1 and later read the variable at import. A backend of the user's own stays."""
    compiler: Any = sys.modules.get("cupy.cuda.compiler")
    backend = getattr(compiler, "_kernel_cache_backend", None)
    if backend is not None and type(backend) is compiler._DiskKernelCacheBackend:
        compiler._set_kernel_cache_backend(type(backend)(path))


def temp(path: str) -> None:
    os.environ.update(dict.fromkeys(places.TEMP_VARIABLES if places.WINDOWS else ["TMPDIR"], path))
    chosen = tempfile.tempdir and os.fsdecode(tempfile.tempdir)
    if chosen and (probe.write_problem(chosen) or (places.WINDOWS and not chosen.isascii())):
        tempfile.tempdir = path


def name_the_user() -> None:
    """Before torch 2.13, Inductor dies of a KeyError if the uid has no account."""
    if places.user_name() is None and (2,) < places.torch_version() < (2, 13):
        os.environ["LOGNAME"] = f"uid_{probe.UID}"
        _state.log.info("This uid has no account, so LOGNAME is now %s", os.environ["LOGNAME"])


def driver_has_started() -> bool:
    from .._cuda import driver

    return driver.started()
