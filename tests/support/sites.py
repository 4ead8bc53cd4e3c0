"""A machine for a job to run on: its own home and temp folder, with real permissions and mounts."""

import ctypes
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

from helpers import ROOT, require, run, script

PROGRAM = ROOT / "tests" / "support" / "programs" / "use_caches.py"
STEPS = f"import sys; sys.path.insert(0, {str(PROGRAM.parent)!r}); from use_caches import *\n"
STRANGER, NO_ACCOUNT = 4321, 54321
OPTIONAL = ("triton", "numba", "flashinfer", "vllm", "warp", "tilelang")
CLONE_NEWNS = 0x20000


def nvrtc_folders():
    """CuPy 13 does not look among pip's packages."""
    spec = importlib.util.find_spec("nvidia")
    return [str(Path(folder, "cuda_nvrtc", "lib")) for folder in (spec.submodule_search_locations if spec else ())]


class Site:
    def __init__(self, folder):
        self.folder, self.prefix, self.mounts_are_private = folder, [], False
        self.home, self.temp, self.work = (self.make(name) for name in ("home", "temp", "work"))
        kept = ("PATH", "PYTHONPATH", "SYSTEMROOT", "CUDA_PATH", "WINEPATH") if os.name == "nt" else ("PATH",)
        self.env = {name: os.environ[name] for name in kept if name in os.environ}
        self.env |= {"HOME": self.home, "TMPDIR": self.temp, "LD_LIBRARY_PATH": os.pathsep.join(nvrtc_folders())}
        if os.name == "nt":
            self.env |= {"USERPROFILE": self.home, "TEMP": self.temp, "TMP": self.temp, "TMPDIR": None}
            self.env["GPUGUARD_CACHE_DIR"] = self.folder / "fallback"

    def make(self, name, mode=0o755):
        (path := self.folder / name).mkdir(parents=True)
        path.chmod(mode)
        return path

    def add_packages(self, *names):
        """Empty ones, for tests that import none of them: install() only asks whether they exist."""
        for name in names:
            (self.make(self.work / name) / "__init__.py").touch()

    def add_jitted_module(self):
        """For the numba step."""
        script(self.work, "import numba", "double = numba.njit(cache=True)(lambda x: 2 * x)", name="jitted.py")

    def mount(self, *arguments):
        """In a namespace of this test's own process, so nothing outlives it."""
        if not self.mounts_are_private:
            require(sys.platform == "linux" and ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "needs to mount")
            run("mount", "--make-rprivate", "/")
            self.mounts_are_private = True
        run("mount", *arguments)

    def remount(self, path, option):
        self.mount("--bind", path, path)
        self.mount("-o", f"remount,bind,{option}", path)

    def fill(self, path):
        self.mount("-t", "tmpfs", "-o", "size=64k,mode=755", "tmpfs", path)
        (path / "data").write_bytes(bytes(64 * 1024))

    def give_away(self, path):
        require(os.name == "posix" and os.geteuid() == 0, "needs root, to act as two users")
        os.chown(path, STRANGER, STRANGER, follow_symlinks=False)
        self.become(0, "setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", "--inh-caps=-all")

    def lose_account(self):
        """In a user namespace, where the interpreter is still readable wherever it lies."""
        self.become(NO_ACCOUNT, "unshare", f"--map-user={NO_ACCOUNT}", f"--map-group={NO_ACCOUNT}")

    def become(self, uid, *prefix):
        works = shutil.which(prefix[0]) and run(*prefix, "id", "-u", status=None).stdout == f"{uid}\n"
        require(works, f"needs {prefix[0]}, and the right to use it")
        self.prefix = list(prefix)

    def run(self, *arguments, **options):
        env = dict.fromkeys(os.environ) | self.env
        return run(*self.prefix, sys.executable, *arguments, env=env, cwd=self.work, **options)

    def use(self, *steps):
        """The steps that failed, with their errors. The process's stderr is left in self.stderr."""
        done = self.run(PROGRAM, *steps)
        self.stderr = done.stderr
        return {step: text for step, text in json.loads(done.stdout.splitlines()[-1]).items() if text != "ok"}

    def install(self, settings="", before="", after="", **options):
        """Each cache's state and path after install()."""
        report = "print(json.dumps({n: (c.state, c.path) for n, c in gpuguard.status().caches.items()}))"
        program = f"import gpuguard, json, os\n{before}\ngpuguard.install({settings})\n{after}\n{report}"
        done = self.run("-c", program, **options)
        self.stderr = done.stderr
        return {name: (state, path and Path(path)) for name, (state, path) in json.loads(done.stdout).items()}

    def files(self, *suffixes):
        paths = (path for path in self.folder.rglob("*") if not suffixes or path.suffix in suffixes)
        return {path: path.is_file() and path.stat().st_mtime_ns for path in paths}
