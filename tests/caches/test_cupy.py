"""CuPy's jitify cache name, and Windows' other ways to break a cache. `tools/wine.py` runs these on Windows CPython."""

import importlib.metadata
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT, needs, require, run, script
from sites import STEPS

from gpuguard._caches import damage
from gpuguard._caches.cupy_fixes import _publish

pytestmark = [pytest.mark.slow, needs("cupy")]
windows = pytest.mark.skipif(os.name != "nt", reason="runs on Windows, or with tools/wine.py")


@pytest.fixture(scope="module")
def cupy_13_0():
    """The release that has the bug: the installed one, or else a copy that pip fetches once."""
    if importlib.metadata.version("cupy-cuda12x") == "13.0.0":
        return {}
    if sys.version_info >= (3, 13):
        pytest.skip("CuPy 13.0.0 has no wheel for this Python")
    if not (folder := ROOT / "build" / f"cupy-13.0.0-{sys.implementation.cache_tag}").exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            pip = [sys.executable, "-m", "pip", "install", f"--target={work}/new", "cupy-cuda12x==13.0.0", "numpy<2"]
            require(run(*pip, status=None).returncode == 0, "pip could not fetch CuPy 13.0.0")
            if not folder.exists():  # another worker may have been quicker
                Path(work, "new").rename(folder)
    return {"PYTHONPATH": folder}


def jitify_files(site):
    return {path.name: stamp for path, stamp in site.files().items() if path.parent.name == "jitify_cache"}


def test_stock_cupy_writes_a_name_that_windows_refuses(site, cupy_13_0):
    site.env |= cupy_13_0
    if os.name == "nt":
        assert "[WinError 123]" in site.use("unknown_version", "jitify")["jitify"]
    else:
        assert site.use("jitify") == {}
        assert [name[:16] for name in jitify_files(site)] == ["jitify_<unknown>"]


@pytest.mark.parametrize("order", ["install first", "import first"])
def test_the_name_is_repaired_and_a_second_process_loads_the_file(site, cupy_13_0, order):
    site.env |= cupy_13_0
    steps = ["unknown_version", "install", "jitify"]
    if order == "install first":  # the Linux wheel says <unknown> by itself
        steps = steps[1:]
    assert site.use(*steps) == {}
    written = jitify_files(site)
    (name,) = written
    assert re.fullmatch(r"jitify_\w+\.json", name)
    assert site.use(*steps) == {}
    assert jitify_files(site) == written
    assert any(re.fullmatch(rule.pattern, name) for rule in damage.LAYOUTS["cupy"])


def test_every_patch_fits_the_installed_cupy(site):
    modules = "cupy.cuda.jitify" + ", cupy.fft._callback" * (os.name != "nt")
    report = "print(gpuguard.status().guards['cupy'].state, cupy.cuda.jitify.os.replace.__name__)"
    assert site.run("-c", f"import gpuguard.auto, {modules}; {report}").stdout.split() == ["active", "_publish"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("release", ["installed", "13.0.0"])
def test_a_kernel_file_that_cannot_be_opened_is_a_miss(site, cupy_13_0, release):
    """A file with no permissions gives the same error as one that another process holds on Windows."""
    site.env |= cupy_13_0 if release == "13.0.0" else {}
    site.give_away(site.make("unrelated"))  # This takes away root's right to open anything.
    assert site.use("cupy") == {}
    (path,) = site.files(".cubin")
    path.chmod(0)
    assert "PermissionError" in site.use("cupy")["cupy"]
    assert site.use("install", "cupy") == {}
    assert list(site.files(".cubin")) == [path]


def test_a_missing_private_name_costs_one_warning_and_not_the_job(site):
    program = "from cupy.cuda import jitify; del jitify.get_build_version; install(); install(); cupy()"
    assert site.run("-c", STEPS + program, faults=True).stderr.count("gpuguard's cupy guard failed") == 1


@windows
@pytest.mark.parametrize("guarded", [False, True])
def test_losing_the_race_for_the_jitify_file_is_tolerated(site, guarded):
    assert site.use("jitify") == {}
    (name,) = jitify_files(site)
    site.env["CUPY_DISABLE_JITIFY_CACHE"] = 1  # it writes without reading, as if the cache had been cold
    with open(site.home / ".cupy" / "jitify_cache" / name):
        failures = site.use(*["install"] * guarded, "jitify")
    if guarded:
        assert (failures, list(jitify_files(site))) == ({}, [name])
    else:
        assert "[WinError 5]" in failures["jitify"]


@windows
@pytest.mark.parametrize("guarded", [False, True])
def test_a_kernel_file_that_another_process_holds_is_a_miss(site, guarded):
    import _winapi

    assert site.use("cupy") == {}
    (path,) = site.files(".cubin")
    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        failures = site.use(*["install"] * guarded, "cupy")
    finally:
        _winapi.CloseHandle(handle)
    assert failures == {} if guarded else "PermissionError" in failures["cupy"]


@windows
def test_renaming_onto_an_entry_that_exists_is_tolerated(tmp_path):
    """As CuPy's FFT callbacks do. Building one needs nvcc, so this calls the replacement for their rename."""
    ours, theirs = script(tmp_path, "same", name="ours"), script(tmp_path, "same", name="theirs")
    with pytest.raises(OSError, match="WinError 183"):
        os.rename(ours, theirs)
    _publish(ours, theirs)
    assert list(tmp_path.iterdir()) == [theirs]


@windows
def test_processes_fill_one_cold_cache_together(site):
    program = STEPS + "install()\nfor n in range(8): cupy(f'__global__ void k{n}() {{}}')"
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: site.run("-c", program), range(3)))
    assert [path.suffix for path in (site.home / ".cupy" / "kernel_cache").iterdir()] == [".cubin"] * 8


@windows
@pytest.mark.parametrize("name", ["Zo\u00eb", "\u4e34\u65f6"], ids=ascii)
def test_a_temp_folder_whose_name_is_not_ascii(site, name):
    site.env |= dict.fromkeys(("TEMP", "TMP"), site.make(name))
    assert "cannot open source file" in site.use("cupy")["cupy"]
    assert site.use("install", "cupy") == {}


@windows
def test_quotes_and_mixed_separators_are_normalised(site):
    site.env["CUPY_CACHE_DIR"] = f'"{site.home}/my caches\\cupy" '
    assert "[WinError 123]" in site.use("cupy")["cupy"]
    assert site.use("install", "cupy") == {}
    assert [path.parent for path in site.files(".cubin")] == [site.home / "my caches" / "cupy"]
