"""torch.compile's cache, and its precompiled headers."""

import contextlib
import os
import re
import sys
from typing import Any

from ..._guard import log
from ..._imports import when_imported
from .. import places, probe
from ..cache import Cache

_PRECOMPILE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"
_OFF_UNTIL_MOVED = "gpuguard"  # torch reads anything but 1 as off


def _default() -> str:
    name = re.sub(r'[\\/:*?"<>|]', "_", places.user_name() or f"uid_{probe.UID}")
    return os.path.join(places.python_temp(), f"torchinductor_{name}")


class Inductor(Cache):
    name, variable, fragments = "inductor", "TORCHINDUCTOR_CACHE_DIR", ("torchinductor", "_inductor/")
    needs_exec = made_at_import = True

    def defaults(self) -> list[str]:
        return [_default()]

    def is_users_choice(self, folder: str) -> bool:
        with contextlib.suppress(places.Nowhere):  # Inductor writes its default into its variable
            return bool(self.chosen()) and folder != _default()
        return bool(self.chosen())

    def prepare(self) -> None:
        """Before torch 2.13, Inductor dies of a KeyError if the uid has no account."""
        super().prepare()
        if places.user_name() is None and (2,) < places.torch_version() < (2, 13):
            os.environ["LOGNAME"] = f"uid_{probe.UID}"
            log.info("This uid has no account, so LOGNAME is now %s", os.environ["LOGNAME"])


class Headers(Cache):
    """torch 2.8 and later keep these in the default folder, whatever the variable says."""

    name, fragments = "inductor_headers", ("precompiled_headers", "inductor_headers")

    def in_use(self) -> bool:
        return places.torch_version() >= (2, 8) and not places.WINDOWS

    def defaults(self) -> list[str]:
        frozen = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
        return [frozen or os.path.join(_default(), "precompiled_headers")]

    def moved(self, path: str) -> None:
        def move(codecache: Any) -> None:
            try:
                codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = path, os.path.join(path, "locks")
                if os.environ.get(_PRECOMPILE) == _OFF_UNTIL_MOVED:
                    codecache.config.cpp_cache_precompile_headers = True
            except AttributeError as error:
                self.guard.fail(error, "Inductor will compile without precompiled headers.")

        # No variable can move them for a child process, so one without gpuguard does without them.
        if os.environ.get(_PRECOMPILE, "1") == "1":
            os.environ[_PRECOMPILE] = _OFF_UNTIL_MOVED
        when_imported("torch._inductor.codecache", move)
