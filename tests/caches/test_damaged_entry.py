"""An error that a damaged entry causes gets a note that names the file, and no other error does."""

import json
import os
import re
import shutil
import sys
import time

import pytest
from helpers import needs, needs_version, run
from sites import STEPS

from gpuguard._caches import damaged_entry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def named(text):
    """The file that a note names, its command, and whether the note is sure."""
    ((doubt, file, command),) = re.findall(
        r"a damaged entry in .* cache(.*)\n  file +(.*) is a .*\n  remove +(.*)", text
    )
    return file, command, not doubt


def add_entry(cache, metadata=""):
    """As much of a Triton entry as makes it one."""
    (folder := cache / ("A" * 52)).mkdir(parents=True)
    (folder / "__grp__k.json").write_text("{}")
    (path := folder / "k.json").write_text(metadata)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "pattern", "size", "symptom"),
    [
        pytest.param("triton", "fill.json", 0, "JSONDecodeError", marks=needs("triton")),
        pytest.param("extension", "answer.so", 20, "file too short", marks=needs("torch")),
        pytest.param("numba", "*.nbc", 100, "UnpicklingError", marks=needs("numba")),
        pytest.param("numba", "*.nbi", 0, "EOFError", marks=needs("numba")),
        pytest.param("warp", "*.meta", 0, "JSONDecodeError", marks=needs("warp")),
    ],
)
def test_the_note_names_the_file_and_its_command_cures_the_job(site, step, pattern, size, symptom):
    site.env["HOME"] = site.make("it's a home")
    site.add_jitted_module()
    job = ("-c", STEPS + f"install(); {step}()")
    site.run(*job)
    (path,) = site.folder.rglob(pattern)
    stamp = path.stat()
    os.truncate(path, size)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    if step != "triton":
        add_entry(site.env["HOME"] / ".triton" / "cache")  # Damage in another library's cache is not the cause.

    error, _, note = site.run(*job, status=1).stderr.rpartition("gpuguard: a damaged")
    assert symptom in error
    assert path.name not in error or step == "extension"
    file, command, sure = named("a damaged" + note)
    assert (file, sure) == (str(path), step in ("extension", "numba"))  # A search found the others.
    run("bash", "-c", command)
    site.run(*job)


@pytest.mark.slow
@needs_version("triton", "3.5")
def test_a_truncated_cubin_is_named_when_the_driver_refuses_it(site):
    """Triton's own code loads the entry and asks the driver, which is a stand-in with the real one's words."""
    program = """
install()
kernel = triton()
from triton.compiler import compiler
from unittest.mock import Mock

refuse = Mock(side_effect=RuntimeError("Triton Error [CUDA]: device kernel image is invalid"))
utils = types.SimpleNamespace(load_binary=refuse, get_device_properties=lambda device: {"max_shared_mem": 1 << 16})
active = types.SimpleNamespace(get_current_device=int, launcher_cls=lambda *arguments: None, utils=utils)
compiler.driver = types.SimpleNamespace(active=active)
kernel._init_handles()
"""
    assert "a damaged entry" not in site.run("-c", STEPS + program, status=1).stderr
    (path,) = site.files(".cubin")
    os.truncate(path, path.stat().st_size // 2)
    file, command, _ = named(site.run("-c", STEPS + program, status=1).stderr)
    assert file == str(path)
    run("bash", "-c", command)
    assert "a damaged entry" not in site.run("-c", STEPS + program, status=1).stderr
    assert path.exists()


@pytest.fixture
def here(site):
    """For tests that raise in their own process, which is a fork."""

    def enter():
        os.environ.clear()
        os.environ.update(HOME=str(site.home), TMPDIR=str(site.temp), TORCHINDUCTOR_CACHE_DIR=str(site.temp))
        return site

    return enter


def test_an_error_with_no_frames_gets_a_guess_that_says_so(here):
    site = here()
    entry = add_entry(site.home / ".triton" / "cache")
    from_a_worker = RuntimeError('File "/x/triton/compiler/compiler.py", line 412\njson.decoder.JSONDecodeError: ...')
    command = f"rm -- {entry.with_name('__grp__k.json')} {entry}"
    assert named(damaged_entry.note(from_a_worker)) == (str(entry), command, False)

    from_a_worker.add_note(damaged_entry.note(from_a_worker))
    wrapped = RuntimeError("the step failed")
    wrapped.__cause__ = from_a_worker
    assert damaged_entry.note(wrapped) == damaged_entry.note(from_a_worker) == from_a_worker.__notes__[0]


def test_an_error_that_names_no_library_gets_no_guess(here):
    (here().make("home/.cache/torch/kernels") / "digamma_arch9.0_nvrtc13.0_sass_1").touch()
    assert damaged_entry.note(RuntimeError("CUDA driver error: invalid argument")) is None


def test_other_errors_and_other_files_get_no_note(here):
    site = here()
    os.environ["TRITON_CACHE_DIR"] = str(site.work)
    entry = add_entry(site.work)
    with pytest.raises(json.JSONDecodeError) as users_own:
        json.loads(entry.read_text())
    (outside := site.home / "libmine.so").touch()
    errors = [users_own.value, OSError(f"{outside}: file too short"), MemoryError(f"triton/compiler/ {entry}")]
    assert [damaged_entry.note(error) for error in errors] == [None] * 3

    shutil.rmtree(entry.parent)
    (site.work / "results.json").write_text("{}\n{}\n")  # the user's, in a folder that also serves as the cache
    assert damaged_entry.note(RuntimeError("triton/compiler/compiler.py JSONDecodeError")) is None


def test_a_library_is_not_blamed_on_a_cache_that_merely_shares_its_folder(here):
    site = here()
    os.environ["TORCH_EXTENSIONS_DIR"] = str(site.work)
    (library := site.make("work/answer") / "answer.so").touch()
    library.with_name("build.ninja").write_text("ninja_required_version = 1.3\ncxx = c++\n")
    assert damaged_entry.note(OSError(f"{library}: file too short")) is None
    from_a_worker = 'File "/x/torch/utils/cpp_extension.py", line 1\nOSError: {}: file too short'.format
    assert damaged_entry.note(RuntimeError(from_a_worker("/elsewhere/libother.so"))) is None
    assert named(damaged_entry.note(RuntimeError(from_a_worker(library))))[0] == str(library)


@pytest.mark.slow
@needs_version("triton", "3.5")
def test_an_empty_autotuning_result_is_named(site):
    """Only the question of which GPU there is gets a stand-in."""
    program = """
install()
from triton import Config, autotune
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
tuner = autotune([config := Config({})], key=[])(triton_source())
tuner.configs_timings = {config: [1.0]}
tuner.check_disk_cache(("key",), [config], bench_fn=lambda: None)
"""
    site.run("-c", STEPS + program)
    (path,) = site.files(".json")
    os.truncate(path, 0)
    assert named(site.run("-c", STEPS + program, status=1).stderr) == (str(path), f"rm -- {path}", False)


def test_a_circular_chain_ends_and_a_search_is_cut_short(here):
    site = here()
    error = RuntimeError("triton/compiler/compiler.py JSONDecodeError")
    error.__context__ = error
    entry = add_entry(site.home / ".triton" / "cache")
    assert named(damaged_entry.note(error))[0] == str(entry)
    clock = iter(range(0, 1000, 10))
    time.monotonic = lambda: next(clock)
    assert damaged_entry.note(error) is None
