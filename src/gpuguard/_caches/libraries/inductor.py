"""torch.compile's cache, and its precompiled headers."""

import os
import re
import sys
from typing import Any

from ..._guard import log
from .. import paths as places
from .. import probe
from ..cache import Cache

_PRECOMPILE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"
_OFF_UNTIL_MOVED = "gpuguard"  # torch reads anything but 1 as off


def _default() -> str:
    name = re.sub(r'[\\/:*?"<>|]', "_", places.user_name() or f"uid_{probe.UID}")
    return os.path.join(places.python_temp(), f"torchinductor_{name}")


class Inductor(Cache):
    name, variable, fragments = "inductor", "TORCHINDUCTOR_CACHE_DIR", ("torchinductor", "_inductor/")
    needs_exec = made_at_import = writes_back_default = True

    def defaults(self) -> list[str]:
        return [_default()]

    def prepare(self) -> bool:
        """getpass.getuser() raises if the uid has no account, and even torch 2.14 has unguarded calls to it."""
        if probe.UID is not None and places.user_name() is None:
            os.environ["LOGNAME"] = f"uid_{probe.UID}"  # Inductor's own stand-in, so its folder stays
            log.info("This uid has no account, so LOGNAME is now %s", os.environ["LOGNAME"])
        return super().prepare()


class Headers(Cache):
    """torch 2.8 and later keep these in the default folder, whatever the variable says."""

    name, fragments = "inductor_headers", ("precompiled_headers", "inductor_headers")

    def in_use(self) -> bool:
        return places.torch_version() >= (2, 8) and not places.WINDOWS

    def defaults(self) -> list[str]:
        frozen = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
        return [frozen or os.path.join(_default(), "precompiled_headers")]

    def move(self, path: str) -> None:
        def redirect(codecache: Any) -> None:
            codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = path, os.path.join(path, "locks")
            if os.environ.get(_PRECOMPILE) == _OFF_UNTIL_MOVED:
                codecache.config.cpp_cache_precompile_headers = True

        # No variable can move them for a child process, so one without gpuguard does without them.
        if os.environ.get(_PRECOMPILE, "1") == "1":
            os.environ[_PRECOMPILE] = _OFF_UNTIL_MOVED
        self.patch("torch._inductor.codecache", redirect)
