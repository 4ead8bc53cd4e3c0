"""The cache of Inductor, which is torch.compile's default backend, and its precompiled C++ headers."""

import os
import re
import sys
from types import ModuleType

from .. import paths, probe
from ..cache import Cache, log_repair

_PRECOMPILE_VARIABLE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"
# torch reads any value but 1 as off. This one also tells gpuguard in a child process that the user did not ask for it.
_OFF_UNTIL_MOVED = "gpuguard"


def _default_folder() -> str:
    user = re.sub(r'[\\/:*?"<>|]', "_", paths.user_name() or f"uid_{probe.UID}")
    return os.path.join(paths.python_temp(), f"torchinductor_{user}")


class Inductor(Cache):
    name = "inductor"
    variable = "TORCHINDUCTOR_CACHE_DIR"
    fragments = ("torchinductor", "_inductor/")
    needs_exec = True
    created_at_import = True
    writes_back_default = True

    def default_folders(self) -> list[str]:
        return [_default_folder()]

    def fix_environment(self) -> list[str]:
        """Also give a name to a uid that has no account, because `getpass.getuser()` would raise.

        Inductor copes with that since torch 2.13, but other parts of torch 2.14 still do not:
        https://github.com/pytorch/pytorch/issues/140765
        """
        if probe.UID is not None and paths.user_name() is None:
            # Inductor falls back to this very name, so its folder stays where it is.
            os.environ["LOGNAME"] = f"uid_{probe.UID}"
            log_repair(f"gpuguard set LOGNAME to {os.environ['LOGNAME']}, because this uid has no account")
        return super().fix_environment()


class InductorHeaders(Cache):
    """torch 2.8 and later keep precompiled headers in Inductor's default folder, whatever its variable says."""

    name = "inductor_headers"

    def in_use(self) -> bool:
        return paths.torch_version() >= (2, 8) and not paths.WINDOWS

    def default_folders(self) -> list[str]:
        set_at_import = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
        return [set_at_import or os.path.join(_default_folder(), "precompiled_headers")]

    def move(self, path: str) -> None:
        """Point Inductor's two globals at the folder.

        No variable can pass the folder on to a child process. So precompiling is switched off in the environment, and
        on again in each process where gpuguard has moved the headers. A child without gpuguard does without them.
        """

        def redirect(codecache: ModuleType) -> None:
            vars(codecache).update(_HEADER_DIR=path, _HEADER_LOCK_DIR=os.path.join(path, "locks"))
            if os.environ.get(_PRECOMPILE_VARIABLE) == _OFF_UNTIL_MOVED:
                codecache.config.cpp_cache_precompile_headers = True

        if os.environ.get(_PRECOMPILE_VARIABLE, "1") == "1":
            os.environ[_PRECOMPILE_VARIABLE] = _OFF_UNTIL_MOVED
        self.after_import("torch._inductor.codecache", redirect)
