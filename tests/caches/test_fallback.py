"""Where a broken cache goes, what is said about it, and what is never touched."""

import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, needs, script
from sites import OPTIONAL

from gpuguard._caches import paths, probe

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), needs("torch", "cupy")]
PRINT = "import logging; logging.basicConfig(level='INFO')"


@pytest.fixture
def homeless(site):
    """A home that cannot be created, even by root."""
    (site.folder / "file").touch()
    site.env["HOME"] = site.folder / "file" / "home"
    site.root = site.temp / f"gpuguard-{os.geteuid()}"
    return site


def test_on_a_healthy_machine_nothing_moves_and_nothing_is_left_behind(site):
    site.add_packages(*OPTIONAL)
    before = site.files()
    caches = site.install(before="variables = dict(os.environ)", after="assert variables == os.environ")
    not_ok = {name: state for name, (state, _) in caches.items() if state != "ok"}
    unused = ["flashinfer_cubins"] if paths.torch_version() >= (2, 8) else ["flashinfer_cubins", "inductor_headers"]
    assert not_ok == dict.fromkeys(unused, "unused")
    assert (site.files(), site.stderr) == (before, "")


def test_the_order_is_cache_dir_then_the_users_cache_then_scratch_then_temp(homeless):
    """Users' warm caches are at these paths, so they must never change."""
    site, own = homeless, homeless.root.name
    assert site.install()["cupy"] == ("redirected", site.temp / own / "cupy")
    site.env["SLURM_TMPDIR"] = site.make("job")
    assert site.install()["cupy"][1] == site.folder / "job" / own / "cupy"
    site.env["XDG_CACHE_HOME"] = site.make("xdg")
    assert site.install()["cupy"][1] == site.folder / "xdg" / "gpuguard" / "cupy"
    assert site.install("cache_dir='mine'")["cupy"][1] == site.work / "mine" / "cupy"


def test_each_caches_folder_below_the_fallback_is_a_stored_format(homeless):
    (homeless.temp / "torchinductor_root").touch()
    homeless.env["LOGNAME"] = "root"
    homeless.add_packages(*OPTIONAL)
    cuda = paths.torch_build().get("cuda")
    tag = f"py3{sys.version_info.minor}{sys.abiflags}_{'cu' + cuda.replace('.', '') if cuda else 'cpu'}"
    names = "cuda_driver cupy inductor inductor_headers numba tilelang torch_kernels triton vllm warp".split()
    wanted = {name: name for name in names}
    wanted |= {"torch_extensions": f"torch_extensions/{tag}", "flashinfer": "flashinfer/.cache/flashinfer"}
    if paths.torch_version() < (2, 8):
        del wanted["inductor_headers"]
    caches = {name: path for name, (state, path) in homeless.install().items() if state == "redirected"}
    assert caches == {name: homeless.root / below for name, below in wanted.items()}


def test_a_new_cache_takes_one_file(homeless):
    package = shutil.copytree(ROOT / "src" / "gpuguard", homeless.work / "gpuguard")
    source = """
        from .. import paths
        from ..cache import Cache

        class Novel(Cache):
            name = "novel"
            variable = "NOVEL_CACHE"
            packages = ("json",)

            def default_folders(self):
                return [paths.home() + "/.novel"]
    """
    script(package / "_caches" / "libraries", source, name="novel.py")
    moved = ("redirected", homeless.root / "novel")
    assert homeless.install(after="assert os.environ['NOVEL_CACHE'].endswith('novel')")["novel"] == moved
    assert [(state, path) for state, path in homeless.install("caches='novel'").values() if path] == [moved]
    assert "novel" in homeless.run("-m", "gpuguard", "run", "--help").stdout


@pytest.mark.parametrize("flaw", ["symlink", "open", "another user's", "file"])
def test_a_folder_that_others_could_fill_is_passed_over(homeless, flaw):
    site = homeless
    if flaw == "symlink":
        site.root.symlink_to(site.make("elsewhere", 0o700))
    elif flaw == "file":
        site.root.touch()
    else:
        site.make(site.root, 0o777 if flaw == "open" else 0o700)
    if flaw == "another user's":
        site.give_away(site.root)
        site.prefix = []  # as root, who could write there
    _, path = site.install()["cupy"]
    assert path.parent.name == f"{site.root.name}-1"
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert not site.root.is_dir() or not any(site.root.iterdir())


def test_a_moved_temp_folder_leaves_room_for_sockets(site):
    site.env |= {"HOME": site.make("a-long-name/" * 8), "TMPDIR": "/proc"}
    site.mount("-t", "tmpfs", "tmpfs", "/var/tmp")
    site.env["SCRATCH"] = "/var/tmp"
    caches = site.install(after="from multiprocessing.connection import Listener; Listener().close()")
    assert str(caches["temp"][1]) == f"/var/tmp/gpuguard-{os.geteuid()}/temp"


def test_sixteen_ranks_that_start_at_once_agree(homeless):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: homeless.install(), range(16)))
    assert answers == [answers[0]] * 16
    assert list(homeless.temp.iterdir()) == [homeless.root]


def test_children_inherit_it_and_home_stays(homeless):
    child = "import subprocess; subprocess.run(['sh', '-c', 'echo $HOME $CUPY_CACHE_DIR $CUDA_CACHE_PATH >&2'])"
    homeless.install(after=child)
    expected = [homeless.env["HOME"], homeless.root / "cupy", homeless.root / "cuda_driver"]
    assert homeless.stderr.split() == list(map(str, expected))


def test_each_redirect_is_one_log_line_and_no_warning(homeless):
    caches = homeless.install(before=PRINT, after="gpuguard.install(mode='record')")
    moved = [name for name, (state, _) in caches.items() if state == "redirected"]
    assert "cupy" in moved
    assert [line.split()[3] for line in homeless.stderr.splitlines()] == moved


def test_overriding_the_users_path_warns_and_says_how_to_opt_out(homeless):
    homeless.env["CUPY_CACHE_DIR"] = homeless.folder / "file"
    homeless.install()
    assert "overrides the path that you set in CUPY_CACHE_DIR" in homeless.stderr
    assert "leave 'cupy' out of caches=" in homeless.stderr
    caches = homeless.install("caches=['torch_extensions']", after="assert os.environ['CUPY_CACHE_DIR'][-4:] == 'file'")
    assert [name for name, (state, _) in caches.items() if state != "unchecked"] == ["torch_extensions"]
    assert homeless.stderr == ""


def test_leaving_entries_behind_warns_and_deletes_none(site):
    (entry := site.make("home/.cache/torch/kernels") / "warm").touch()  # torch reads no read-only cache
    site.remount(site.home, "ro")
    site.install()
    assert "entries in the old folder will not be used" in site.stderr
    assert entry.exists()


@pytest.mark.gpu
def test_it_warns_when_it_is_too_late(homeless):
    homeless.env |= {name: os.environ[name] for name in ("SIMULATOR_LIBRARY", "PYTHONPATH") if name in os.environ}
    homeless.install(before="import torch; torch.zeros(1, device='cuda')")
    late = [line for line in homeless.stderr.splitlines() if "too late" in line]
    assert [line.split(" moved the ")[1].split()[0] for line in late] == ["cuda_driver", "torch_kernels"]


def test_no_folder_is_made_for_a_library_that_is_not_installed(homeless):
    absent = ["cupy", "triton", "numba", "flashinfer", "vllm", "tilelang"]
    (homeless.work / "warp.py").touch()  # the user's own
    caches = homeless.install(before=f"import sys; sys.modules |= dict.fromkeys({absent})")
    assert {caches[name] for name in (*absent, "warp")} == {("unused", None)}
    assert {path.name for path in homeless.root.iterdir()} == {"torch_kernels", "torch_extensions", "cuda_driver"}


def test_a_fault_in_one_cache_spares_the_others(homeless):
    fault = "from gpuguard._caches.libraries import cuda_driver; cuda_driver.CudaDriver.default_folders = None"
    assert homeless.install(before=fault, faults=True)["cupy"][0] == "redirected"
    assert homeless.stderr.count("gpuguard's caches guard failed (TypeError") == 1


def test_a_handlers_timeout_during_the_probe_arrives_and_moves_nothing(site):
    program = """
        import gpuguard, os, signal
        def expire(*_):
            raise TimeoutError("the job's own")
        signal.signal(signal.SIGALRM, expire)
        statvfs, os.statvfs = os.statvfs, lambda path: signal.raise_signal(signal.SIGALRM)
        gpuguard.install()
    """
    assert "TimeoutError: the job's own" in site.run(script(site.work, program), status=1).stderr
    assert list(site.home.iterdir()) == []


def test_a_full_stderr_does_not_change_the_exit_status(homeless):
    homeless.env["CUPY_CACHE_DIR"] = "~/kernels"
    homeless.install(before=f"{PRINT}; os.dup2(os.open('/dev/full', os.O_WRONLY), 2)")


def test_a_file_size_limit_counts_as_a_quota(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    problem = probe.write_problem(str(tmp_path))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.access(tmp_path, os.W_OK)
    assert "cannot be written" in problem


def test_the_probes_cost_does_not_grow_with_the_cache(site):
    folder, counts = site.make("home/.cupy/kernel_cache"), []
    counter = "import sys; calls = []; sys.setprofile(lambda *_: calls.append(1)); from gpuguard import _caches"
    for size in (200, 5000):
        for number in range(size):
            (folder / f"{number}.cubin").touch()
        caches = site.install(before=counter, after="sys.setprofile(None); print(len(calls), file=sys.stderr)")
        assert caches["cupy"] == ("ok", folder)
        counts.append(int(site.stderr))
    assert counts[1] < 1.05 * counts[0]
