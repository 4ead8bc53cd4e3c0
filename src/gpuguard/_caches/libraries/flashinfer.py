"""FlashInfer's builds, and its precompiled kernels, which it calls cubins. It reads both variables at import."""

import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from .. import paths, probe
from ..cache import Cache

_BELOW_BASE = os.path.join(".cache", "flashinfer")
_CUBIN_VARIABLE = "FLASHINFER_CUBIN_DIR"
#: This module holds FlashInfer's paths. It stays in `sys.modules` even after `import flashinfer` has failed.
_ENV_MODULE = "flashinfer.jit.env"


def _imported_modules() -> Iterator[ModuleType]:
    """Yield those of FlashInfer's modules that have been imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer.") and type(module) is ModuleType:
            yield module


def _repoint_globals(old: Path, new: Path) -> None:
    """Change each path below `old` in FlashInfer's modules to the same path below `new`.

    Changing `flashinfer.jit.env` is not enough. Modules such as `jit.cubin_loader` and `deep_gemm` copy its paths with
    `from .env import ...`, and would then download a kernel to one folder while others look for it in another.
    """
    for module in _imported_modules():
        for name, value in list(vars(module).items()):
            if name == _CUBIN_VARIABLE and os.environ.get(name):
                continue  # The user has chosen that folder, and it is examined separately.
            if issubclass(type(value), Path) and value.is_relative_to(old):
                setattr(module, name, new / value.relative_to(old))


class FlashInfer(Cache):
    """The kernels that FlashInfer builds. Its variable takes the place of the home folder."""

    name = "flashinfer"
    variable = "FLASHINFER_WORKSPACE_BASE"
    packages = ("flashinfer",)
    fragments = (".cache/flashinfer", "flashinfer/jit/")
    needs_exec = True

    def in_use(self) -> bool:
        # On Windows, FlashInfer keeps its cache outside the home folder and ignores the variable.
        return not paths.WINDOWS and super().in_use()

    def default_folders(self) -> list[str]:
        return [os.path.join(paths.home(), _BELOW_BASE)]

    def configured_folder(self) -> str:
        base = super().configured_folder()
        return os.path.join(base, _BELOW_BASE) if base else ""

    def fallback_subfolder(self) -> str:
        return _BELOW_BASE

    def move(self, path: str) -> None:
        base = Path(path).parents[1]
        super().move(str(base))
        if env := sys.modules.get(_ENV_MODULE):
            _repoint_globals(env.FLASHINFER_CACHE_DIR, Path(path))
            vars(env)["FLASHINFER_BASE_DIR"] = base


def _version(package: str) -> str | None:
    """Return the version of FlashInfer or of its package of cubins, or None for a source checkout that has none."""
    return paths.assigned_strings(package, "_build_meta.py").get("__version__")


def _package_folder() -> str | None:
    """Return the folder of the flashinfer-cubin package, if FlashInfer would use it. It refuses another version's."""
    folder = paths.package_folder("flashinfer_cubin")
    if folder is None:
        return None
    versions = {_version("flashinfer"), _version("flashinfer_cubin")} - {None}
    if len(versions) > 1 and not os.environ.get("FLASHINFER_DISABLE_VERSION_CHECK"):
        return None
    return os.path.join(folder, "cubins")


def _obeys_cubin_variable() -> bool:
    """Return False if FlashInfer prefers the package to the variable, as it does before 0.6.16.

    See https://github.com/flashinfer-ai/flashinfer/issues/2976
    """
    version = _version("flashinfer")
    return version is None or paths.version_numbers(version) >= (0, 6, 16) or _package_folder() is None


class FlashInferCubins(Cache):
    """The cubins, if they are in the flashinfer-cubin package or in a folder of the user's choice.

    FlashInfer creates links among them, and downloads those that are missing. That fails in a package that root has
    installed: https://github.com/flashinfer-ai/flashinfer/issues/2834

    An empty folder would be no cure, since a job with no network needs the package's files. So the new folder has
    links to them. With neither the package nor the variable, the cubins lie in the `flashinfer` cache and move with it.
    """

    name = "flashinfer_cubins"
    variable = _CUBIN_VARIABLE
    packages = ("flashinfer",)
    preferences = (probe.allows_exec,)  # A few of the downloads are shared libraries.
    writes_in_subfolders = False

    def in_use(self) -> bool:
        return not paths.WINDOWS and super().in_use() and bool(self.configured_folder() or _package_folder())

    def default_folders(self) -> list[str]:
        folder = _package_folder()
        if folder is None:
            raise paths.NoUsablePath("the flashinfer-cubin package is not in use")
        return [folder]

    def configured_folder(self) -> str:
        return super().configured_folder() if _obeys_cubin_variable() else ""

    def _source(self) -> str | None:
        """Return the folder that holds the cubins before the move."""
        configured = self.configured_folder()
        return os.path.abspath(configured) if configured and not paths.is_unexpanded(configured) else _package_folder()

    def folders(self) -> tuple[str, ...]:
        """Return the package's folder too, if the variable cannot be expanded and so names no cubins."""
        package = _package_folder() if paths.is_unexpanded(self.configured_folder()) else None
        return (*super().folders(), *filter(None, [package]))

    def fallback_subfolder(self) -> str:
        """Return a name of its own for each environment and release, whose links lead to different files."""
        identity = f"{self._source()} {_version('flashinfer_cubin')}"
        return f"{zlib.crc32(os.fsencode(identity)):08x}"

    def move(self, path: str) -> None:
        def redirect(env: ModuleType) -> None:
            for module in _imported_modules():
                if _CUBIN_VARIABLE in vars(module):  # The global has the same name as the variable.
                    setattr(module, _CUBIN_VARIABLE, Path(path))

        obeys_variable = _obeys_cubin_variable()
        if obeys_variable:
            super().move(path)
        if _ENV_MODULE in sys.modules or not obeys_variable:
            self.after_import(_ENV_MODULE, redirect)
