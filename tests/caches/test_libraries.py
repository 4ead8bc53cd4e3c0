"""numba, and the libraries that are too heavy for the test extra. Each of those runs where it is installed."""

import os
import sys

import pytest
from helpers import needs
from sites import STEPS

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), pytest.mark.slow]
BUILT = (".so", ".o", ".log")


def heavy(*names):
    return [pytest.param(name, marks=needs(name)) for name in names]


@needs("numba")
@pytest.mark.parametrize("flaw", ["read-only", "full"])
def test_numba_caches_a_function_whose_package_and_home_cannot_be_written(site, flaw):
    if flaw == "full":
        site.fill(site.home)
        site.fill(site.make("work/__pycache__"))
    site.add_jitted_module()
    if flaw == "read-only":
        site.remount(site.home, "ro")
        site.remount(site.work, "ro")
    # In one process, so numba is imported before install().
    late = site.run("-c", STEPS + "print(outcome('numba')); sys.modules.pop('jitted', 0); install(); numba()")
    assert ("no locator available" if flaw == "read-only" else "No space left") in late.stdout
    (entry,) = built = site.files(".nbc")
    assert entry.is_relative_to(site.temp / f"gpuguard-{os.geteuid()}" / "numba")
    assert site.use("install", "numba") == {}
    assert site.files(".nbc") == built


@needs("numba")
@pytest.mark.parametrize("variable", [None, "$UNSET/numba"])
def test_numba_keeps_a_writable_folder_beside_the_source(site, variable):
    site.add_jitted_module()
    site.remount(site.home, "ro")
    site.env["NUMBA_CACHE_DIR"] = variable
    assert site.use("install", "numba") == {}
    assert [path.parent for path in site.files(".nbc")] == [site.work / "__pycache__"]


@needs("numba")
def test_numbas_variable_is_expanded_even_after_its_import(site):
    site.add_jitted_module()
    site.env |= {"NUMBA_CACHE_DIR": "$SCRATCH/numba", "SCRATCH": site.make("scratch")}
    site.run("-c", STEPS + "__import__('numba'); install(); numba()")
    assert [path.parents[1] for path in site.files(".nbc")] == [site.folder / "scratch" / "numba"]


@pytest.mark.parametrize("library", heavy("flashinfer", "tilelang", "vllm", "warp"))
def test_a_read_only_home_fails_on_stock_and_works_with_gpuguard(site, library):
    site.env["CUDA_HOME"] = os.environ.get("CUDA_HOME")
    site.remount(site.home, "ro")
    assert "Read-only file system" in site.use(library)[library]
    assert site.use("install", library) == {}
    assert any(path.is_relative_to(site.temp / f"gpuguard-{os.geteuid()}" / library) for path in site.files(*BUILT))


@pytest.mark.parametrize("library", heavy("flashinfer", "tilelang", "warp"))
def test_the_default_is_where_the_library_has_it_and_moves_after_the_import(site, library):
    _, default = site.install()[library]
    program = f"""
import subprocess
{library}()
assert os.listdir({str(default)!r})
subprocess.run(["mount", "--bind", "-o", "ro", {str(site.home)!r}, {str(site.home)!r}], check=True)
install()
"""
    asks = {
        "flashinfer": "import flashinfer.jit.env as env; print(env.FLASHINFER_JIT_DIR)",
        "tilelang": "from tilelang import env; print(env.TILELANG_CACHE_DIR)",
        "warp": "import warp; print(warp.config.kernel_cache_dir)",
    }
    site.remount(site.work, "rw")  # enters a namespace of its own
    answer = site.run("-c", STEPS + program + asks[library]).stdout.splitlines()[-1]
    assert answer.startswith(str(site.temp / f"gpuguard-{os.geteuid()}" / library))


def test_only_the_first_of_tilelangs_folders_moves(site):
    site.add_packages("tilelang")
    site.env["TILELANG_CACHE_DIR"] = "/proc/cache::~/shared"
    _, path = site.install(after="import sys; print(os.environ['TILELANG_CACHE_DIR'], file=sys.stderr)")["tilelang"]
    assert site.stderr.endswith(f"{path}:{site.home}/shared\n")


def test_flashinfers_variable_stands_for_the_home(site):
    site.add_packages("flashinfer")
    site.env["FLASHINFER_WORKSPACE_BASE"] = site.temp
    assert site.install()["flashinfer"] == ("ok", site.temp / ".cache" / "flashinfer")
    (site.temp / ".cache").touch()
    again = "os.environ['TRITON_HOME'] = '/tmp'; gpuguard.install()"  # a change makes it look again
    state, _ = site.install(
        after=f"{again}; assert os.environ['FLASHINFER_WORKSPACE_BASE'].endswith('gpuguard/flashinfer')"
    )["flashinfer"]
    assert state == "redirected"


@needs("cupy")
def test_cupys_kernels_stay_on_a_noexec_mount_and_only_its_callbacks_move(site):
    site.remount(site.home, "noexec")
    caches = site.install()
    assert caches["cupy"] == ("ok", site.home / ".cupy" / "kernel_cache")
    assert caches["cupy_callbacks"] == ("redirected", site.temp / f"gpuguard-{os.geteuid()}" / "cupy_callbacks")
