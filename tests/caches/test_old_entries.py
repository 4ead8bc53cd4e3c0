"""A cache that moves keeps its hits: real builds, which must then be found with no compiler."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import needs
from sites import STEPS

from gpuguard._caches import paths

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), needs("torch", "triton", "cupy")]

KEY, OTHER_KEY = "C3" * 26, "D4" * 26
CUBIN = "a1" * 20 + ".cubin"
LOST = "will not be used"


def write(path, text="{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def with_no_compiler(site, *steps):
    """The steps that failed."""
    return site.use(*(f"{step}_with_no_compiler" if step != "install" else step for step in steps))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "variable"),
    [
        ("triton", None),
        ("triton", "TRITON_CACHE_DIR"),
        ("cupy", None),
        ("inductor_library", "TORCHINDUCTOR_CACHE_DIR"),
        pytest.param("warp", None, marks=needs("warp")),
        pytest.param("warp", "WARP_CACHE_PATH", marks=needs("warp")),
        pytest.param("tilelang", None, marks=needs("tilelang")),
    ],
)
def test_a_prebuilt_read_only_cache_needs_no_compiler(site, step, variable):
    site.env["PYTHONPATH"] = os.environ.get("PYTHONPATH")
    if variable:
        site.env[variable] = site.home / "prebuilt"
    assert "no compiler" in str(with_no_compiler(site, step))
    assert site.use(step) == {}
    site.remount(site.home, "ro")
    assert with_no_compiler(site, "install", step) == {}
    assert LOST not in site.stderr


@pytest.mark.slow
def test_cupy_finds_its_old_kernels_and_headers_and_adds_new_ones(site):
    assert site.use("cupy", "jitify") == {}
    site.remount(site.home, "ro")
    new_kernel = "cupy('extern \"C\" __global__ void other() {}')"
    assert "Read-only file system" in site.run("-c", STEPS + new_kernel, status=1).stderr
    site.run("-c", STEPS + f"install(); {new_kernel}; cupy_with_no_compiler()")
    moved = site.temp / f"gpuguard-{os.geteuid()}" / "cupy"
    assert sorted(file.is_symlink() for file in moved.glob("*.cubin")) == [False, True]
    (headers,) = moved.glob("jitify_*")
    assert headers.read_bytes() == (site.home / ".cupy" / "jitify_cache" / headers.name).read_bytes()


@pytest.mark.slow
def test_a_library_on_a_noexec_mount_is_copied_and_the_old_folder_is_unchanged(site):
    site.env["TRITON_CACHE_DIR"] = old = site.make("old")
    assert site.use("triton") == {}
    before = contents(old)
    site.remount(old, "noexec")
    assert with_no_compiler(site, "install", "triton") == {}
    assert contents(old) == before


@pytest.mark.slow
def test_the_triton_kernels_that_inductor_kept_in_its_own_cache_are_found(site):
    site.env |= {"TORCHINDUCTOR_CACHE_DIR": site.home / "inductor"}
    site.env |= {"TRITON_CACHE_DIR": site.home / "inductor" / "triton" / "0"}  # as Inductor sets it
    assert site.use("triton") == {}
    site.env["TRITON_CACHE_DIR"] = None
    site.remount(site.home, "ro")
    assert with_no_compiler(site, "install", "triton") == {}


@pytest.mark.slow
@pytest.mark.skipif(paths.torch_version() < (2, 8), reason="needs torch 2.8")
def test_a_compiled_graph_and_its_precompiled_header_are_hits(site):
    assert site.use("inductor") == {}
    built = site.files(".so", ".gch")
    site.remount(next(site.temp.glob("torchinductor_*")), "ro")
    hits = "from torch._dynamo.utils import counters; assert counters['inductor']['fxgraph_cache_hit']"
    site.run("-c", STEPS + f"install(); inductor(); {hits}")
    shown = site.files(".so", ".gch").keys() - built.keys()
    assert sorted(file.resolve() for file in shown) == sorted(built)
    assert {file.suffix for file in shown} == {".so", ".gch"}


@pytest.fixture
def old(site):
    """A folder for Triton that holds one entry, and that the test makes read-only or broken."""
    site.env["TRITON_CACHE_DIR"] = folder = site.make("old")
    write(folder / KEY / "k.ttir", "code")
    write(folder / KEY / "k.autotune.json")
    return folder


def test_only_the_librarys_own_entries_show_and_what_it_rewrites_is_a_copy(site, old):
    write(old / "dataset" / "cat.json")
    write(old / KEY / "lock")
    site.remount(old, "noexec")
    before = contents(old)
    _, new = site.install()["triton"]
    shown = {str(file.relative_to(new)): file.is_symlink() for file in new.glob("*/*")}
    assert shown == {f"{KEY}/k.ttir": True, f"{KEY}/k.autotune.json": False}
    write(new / KEY / "k.autotune.json", "[]")
    assert contents(old) == before


def test_a_later_run_adds_new_entries_and_mends_links_to_a_folder_that_has_gone(site, old):
    site.remount(site.make("noexec"), "noexec")
    site.env["TRITON_CACHE_DIR"] = first = shutil.copytree(old, site.folder / "noexec" / "first")
    _, new = site.install()["triton"]
    files = site.files()
    site.install()
    assert site.files() == files
    shutil.rmtree(new / KEY)
    site.install()
    assert (new / KEY / "k.ttir").exists()
    site.env["TRITON_CACHE_DIR"] = second = first.rename(first.with_name("second"))
    write(second / OTHER_KEY / "k.ttir", "more code")
    site.install()
    assert [(new / key / "k.ttir").read_text() for key in (KEY, OTHER_KEY)] == ["code", "more code"]


def test_what_the_new_folder_holds_stays_and_an_empty_entry_is_filled(site, old):
    site.remount(old, "ro")
    new = site.home / ".cache" / "gpuguard" / "triton"
    write(new / KEY / "k.autotune.json", "[]")
    assert site.install()["triton"] == ("redirected", new)
    assert [(new / KEY / name).read_text() for name in ("k.autotune.json", "k.ttir")] == ["[]", "code"]


def test_a_damaged_file_is_left_behind_with_the_file_that_lists_it(site, old):
    for name in ("__grp__k.json", "k.json", "k.cubin"):
        write(old / OTHER_KEY / name)
    site.remount(old, "ro")
    _, new = site.install()["triton"]
    assert [file.name for file in new.glob(f"{OTHER_KEY}/*")] == ["k.json"]
    assert LOST in site.stderr


def test_code_that_another_user_left_in_the_temp_folder_is_not_taken(site):
    site.temp.chmod(0o1777)
    planted = write(site.temp / "torchinductor_root" / "d4" / ("c" + "d4e" * 17 + ".py"))
    site.give_away(planted.parents[1])
    state, new = site.install()["inductor"]
    assert (state, list(new.iterdir())) == ("redirected", [])


def test_a_folder_that_was_filled_under_its_unexpanded_name_keeps_its_entries(site):
    site.env["CUPY_CACHE_DIR"] = "~/kernels"
    write(site.work / "~" / "kernels" / CUBIN, "a kernel")
    assert site.install()["cupy"] == ("ok", site.home / "kernels")
    assert (site.home / "kernels" / CUBIN).read_text() == "a kernel"


def test_what_inductor_writes_in_place_does_not_reach_the_old_folder(site):
    key = "c" + "d4e" * 17
    site.env["TORCHINDUCTOR_CACHE_DIR"] = old = site.make("old")
    names = [f"{key}/{key}.wrapper.cpp", f"d4/{key}.cu", f"d4/{key}.so.load_ok"]
    sources = [write(old / name, "code") for name in names]
    site.remount(old, "noexec")
    _, new = site.install()["inductor"]
    for source in sources:
        (new / source.parent.name).mkdir(exist_ok=True)
        with open(new / source.relative_to(old), "a") as file:  # AOTInductor appends its command like this.
            file.write("// Compile cmd")
        assert source.read_text() == "code"


def test_inductors_entries_follow_it_when_the_temp_folder_moves(site):
    site.env |= {"TMPDIR": "/proc", "TEMP": site.temp, "LOGNAME": "me"}  # Python passes over the first.
    entry = write(site.temp / "torchinductor_me" / "d4" / ("c" + "d4e" * 17 + ".py"), "code")
    caches = site.install()
    assert caches["inductor"] == ("redirected", caches["temp"][1] / "torchinductor_me")
    assert (caches["inductor"][1] / "d4" / entry.name).read_text() == "code"


@pytest.mark.parametrize(
    ("cache", "folder", "entry"),
    [
        ("cuda_driver", ".nv/ComputeCache", "3/f/5d1c0a77e2b914"),
        ("flashinfer", ".cache/flashinfer", f"cubins/{'a1' * 20}/gemm/k.bin"),
        ("vllm", ".cache/vllm", "torch_compile_cache/0a1b2c3d4e/rank_0_0/backbone/vllm_compile_cache.py"),
    ],
)
def test_the_entries_of_libraries_that_need_a_gpu_to_build_show_too(site, cache, folder, entry):
    site.add_packages("flashinfer", "vllm")
    write(site.home / folder / entry, "built")
    site.remount(site.home, "ro")
    assert (site.install()[cache][1] / entry).read_text() == "built"


def test_cupys_callbacks_are_copied_from_a_noexec_mount(site):
    callback = write(site.home / ".cupy" / "callback_cache" / "cupy_callback_0.so", "built")
    site.remount(site.home, "noexec")
    copy = site.install()["cupy_callbacks"][1] / callback.name
    assert (copy.is_symlink(), copy.read_text()) == (False, "built")


def test_ranks_that_start_at_once_each_see_every_entry(site):
    site.env["CUPY_CACHE_DIR"] = old = site.make("old")
    for number in range(200):
        write(old / f"{number:040x}.cubin")
    site.remount(old, "ro")
    count = "import glob; assert len(glob.glob(os.environ['CUPY_CACHE_DIR'] + '/*.cubin')) == 200"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: site.install(after=count), range(4)))
