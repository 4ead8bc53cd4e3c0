"""FlashInfer's cubins in a package that cannot be written, and a move after its import.

FlashInfer is too heavy for the test extra, so the tests that import it run only where it is installed.
"""

import hashlib
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import needs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

ARTIFACTS = "a1" * 20
CUBIN = b"a kernel"
SHA256 = hashlib.sha256(CUBIN).hexdigest()
#: As FlashInfer's MoE kernels do, this reads a cubin, links a folder, and fetches a cubin that the package lacks.
USE_CUBINS = f"""
import os
from flashinfer.jit import cubin_loader, env

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
assert cubin_loader.get_artifact("{ARTIFACTS}/gemm/packaged.cubin", "{SHA256}")
print("read the package")
del os.environ["FLASHINFER_NO_DOWNLOAD"]
link = env.FLASHINFER_CUBIN_DIR / "flashinfer" / "export"
cubin_loader.ensure_symlink(link, env.FLASHINFER_CUBIN_DIR / "{ARTIFACTS}")
assert cubin_loader.get_artifact("{ARTIFACTS}/gemm/missing.cubin", "{SHA256}")
assert (link / "gemm" / "missing.cubin").exists()
"""


def add_package(site, name, version):
    package = site.make(site.work / name)
    (package / "__init__.py").touch()
    (package / "_build_meta.py").write_text(f'__version__ = "{version}"\n')
    return package


def add_read_only_cubins(site, version):
    """A package with the layout and the interface of flashinfer-cubin, which itself takes 2 GB."""
    package = add_package(site, "flashinfer_cubin", version)
    cubins = site.make(package / "cubins")
    (package / "__init__.py").write_text(
        f"from ._build_meta import __version__\nget_cubin_dir = lambda: {str(cubins)!r}\n"
    )
    (site.make(cubins / ARTIFACTS / "gemm") / "packaged.cubin").write_bytes(CUBIN)
    (cubins / ARTIFACTS / "gemm" / "packaged.cubin.lock").touch()
    for number in range(300):
        (cubins / ARTIFACTS / "fmha").mkdir(exist_ok=True)
        (cubins / ARTIFACTS / "fmha" / f"{number}.cubin").write_bytes(CUBIN)
    site.remount(package, "ro")
    return cubins


def cubin_variable(site):
    """Return the cubins' state and path after install(), and the value of their variable."""
    caches = site.install(after="import sys; print(os.environ.get('FLASHINFER_CUBIN_DIR', ''), file=sys.stderr)")
    return *caches["flashinfer_cubins"], site.stderr.splitlines()[-1]


def test_a_read_only_package_gets_a_writable_folder_that_shows_its_cubins(site):
    add_package(site, "flashinfer", "0.7.8")
    add_read_only_cubins(site, "0.7.8")
    state, folder, variable = cubin_variable(site)
    assert (state, folder.parent) == ("redirected", site.home / ".cache" / "gpuguard" / "flashinfer_cubins")
    assert site.stderr == f"{folder}\n" == f"{variable}\n"
    for name in ("gemm/packaged.cubin", "fmha/299.cubin"):
        assert (folder / ARTIFACTS / name).read_bytes() == CUBIN
    for name in ("gemm/missing.cubin", "gemm/packaged.cubin.lock", "fmha/missing.cubin"):
        (folder / ARTIFACTS / name).write_bytes(CUBIN)

    files = site.files()
    assert cubin_variable(site) == (state, folder, variable)
    site.env["FLASHINFER_CUBIN_DIR"] = folder  # A child process inherits this.
    assert cubin_variable(site) == ("ok", folder, variable)
    assert site.files() == files


def test_a_folder_that_the_last_release_linked_whole_becomes_writable(site):
    add_package(site, "flashinfer", "0.7.8")
    cubins = add_read_only_cubins(site, "0.7.8")
    _, folder, _ = cubin_variable(site)
    shutil.rmtree(folder)
    (site.make(folder / ARTIFACTS) / "fmha").symlink_to(cubins / ARTIFACTS / "fmha")
    cubin_variable(site)
    (folder / ARTIFACTS / "fmha" / "missing.cubin").write_bytes(CUBIN)
    assert len(list(folder.glob(f"{ARTIFACTS}/*/*.cubin"))) == 302
    assert "will not be used" not in site.stderr


def test_a_package_that_flashinfer_would_ignore_is_left_alone(site):
    add_package(site, "flashinfer", "0.7.8")
    add_read_only_cubins(site, "0.6.13")
    assert cubin_variable(site) == ("unused", None, "")


@pytest.mark.parametrize(("version", "state"), [("0.6.15.post1", "redirected"), ("0.6.16", "ok")])
def test_the_users_folder_counts_only_if_flashinfer_would_use_it(site, version, state):
    add_package(site, "flashinfer", version)
    add_read_only_cubins(site, version)
    site.env["FLASHINFER_CUBIN_DIR"] = users = site.make("cubins")
    actual_state, _, variable = cubin_variable(site)
    assert (actual_state, variable) == (state, str(users))


def test_a_read_only_folder_of_the_users_keeps_its_cubins(site):
    add_package(site, "flashinfer", "0.7.8")
    site.env["FLASHINFER_CUBIN_DIR"] = users = site.make("cubins")
    (users / "mine.cubin").write_bytes(CUBIN)
    site.remount(users, "ro")
    _, _, variable = cubin_variable(site)
    assert Path(variable) != users
    assert Path(variable, "mine.cubin").read_bytes() == CUBIN
    assert "overrides the path that you set in FLASHINFER_CUBIN_DIR" in site.stderr
    assert "will not be used" not in site.stderr


@pytest.fixture
def real_site(site):
    """A site where the real FlashInfer can be imported with no GPU, and fetches its cubins from a local folder."""
    repository = site.make("repository")
    (site.make(repository / ARTIFACTS / "gemm") / "missing.cubin").write_bytes(CUBIN)
    site.env |= {"FLASHINFER_CUDA_ARCH_LIST": "8.0", "FLASHINFER_CUBINS_REPOSITORY": repository}
    site.env["PYTHONPATH"] = os.environ.get("PYTHONPATH")
    return site


@pytest.mark.slow
@needs("flashinfer")
def test_flashinfer_works_with_a_read_only_package(real_site):
    add_read_only_cubins(real_site, importlib.metadata.version("flashinfer-python"))
    stock = real_site.run("-c", USE_CUBINS, status=1)
    assert "read the package" in stock.stdout
    assert "Read-only file system" in stock.stderr
    real_site.run("-c", "import flashinfer.deep_gemm, gpuguard.auto" + USE_CUBINS)
    real_site.run("-c", "import gpuguard.auto" + USE_CUBINS)


@pytest.mark.slow
@needs("flashinfer")
def test_after_its_import_no_part_of_flashinfer_keeps_the_old_folder(real_site):
    real_site.remount(real_site.work, "rw")  # This enters a mount namespace of the test's own.
    program = f"""
import gc, pathlib, subprocess, sys
import flashinfer.artifacts, flashinfer.deep_gemm, gpuguard
from flashinfer.jit import cubin_loader, env

def leftovers():
    namespaces = [namespace for namespace in gc.get_objects() if type(namespace) is dict]
    values = [value for namespace in namespaces for value in namespace.values()]
    paths = [str(value) for value in values if type(value) in (str, pathlib.PosixPath)]
    paths = [path for path in paths if not path.endswith(".log")]  # That file is open already.
    return [path for path in paths if path.startswith({str(real_site.home / ".cache" / "flashinfer")!r})]

assert leftovers()
subprocess.run(["mount", "--bind", "-o", "ro", {str(real_site.home)!r}, {str(real_site.home)!r}], check=True)
gpuguard.install()
assert not leftovers(), leftovers()
assert cubin_loader.get_artifact("{ARTIFACTS}/gemm/missing.cubin", "{SHA256}")
assert (env.FLASHINFER_CUBIN_DIR / "{ARTIFACTS}/gemm/missing.cubin").exists()
"""
    real_site.run("-c", program)
