"""Real libraries on broken machines: each fails without gpuguard, and works with it."""

import re
import sys

import pytest
from helpers import needs, script
from sites import NO_ACCOUNT, STEPS

from gpuguard._caches import paths

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
    needs("torch", "triton", "cupy"),
    pytest.mark.slow,
]

IN_HOME = ["triton", "extension", "cupy"]
ORACLE = ["torch_kernels"] if paths.torch_version() >= (2, 14) and "cuda" in paths.torch_build() else []


def read_only_home(site):
    site.remount(site.home, "ro")
    return [*IN_HOME, *ORACLE]


def no_account(site):
    site.give_away(site.home)  # as HOME=/ is
    site.lose_account()
    return IN_HOME


def no_account_and_no_home(site):
    site.env["HOME"] = None
    site.give_away(site.work)  # the libraries try ./~
    site.lose_account()
    return IN_HOME


def full_home(site):
    site.fill(site.home)
    return IN_HOME


def noexec(site):
    site.env["TRITON_CACHE_DIR"] = site.temp / "triton"
    site.env["TORCH_EXTENSIONS_DIR"] = site.temp / "extensions"
    site.env["CUPY_CACHE_DIR"] = site.temp / "cupy"
    site.remount(site.temp, "noexec")
    return ["extension", "inductor_library", "cupy_callback", *["triton"] * (paths.torch_version() >= (2, 9))]


def file_in_the_way(site):
    (site.folder / "file").touch()
    site.env["TORCHINDUCTOR_CACHE_DIR"] = site.folder / "file" / "inductor"
    for name in (".triton", ".cupy"):
        (site.home / name).touch()
    return ["triton", "cupy", "optimizer" if paths.torch_version() >= (2, 9) else "inductor_library"]


def headers_of_another_user(site):
    if paths.torch_version() < (2, 8):
        pytest.skip("needs torch 2.8")
    site.give_away(site.make("temp/torchinductor_root"))
    site.env["TORCHINDUCTOR_CACHE_DIR"] = site.make("good")
    return ["inductor"]


def entries_of_another_user(site):
    assert site.use("triton", "cupy") == {}
    for path in site.home.rglob("*"):
        path.chmod(0o777 if site.home in path.parents[:2] else 0o700)
        site.give_away(path)
    return ["cupy", "triton"]


def empty_variables(site):
    site.env |= {"TRITON_CACHE_DIR": "", "CUPY_CACHE_DIR": ""}
    return ["cupy", *["triton"] * (paths.torch_version() >= (2, 9))]  # an older Triton ignores it


def no_temp_folder(site):
    site.remount(site.work, "ro")
    site.mount("--bind", site.home, site.home)
    for folder in ("/var/tmp", "/tmp", site.temp):
        site.mount("--rbind", folder, folder)
        site.mount("-o", "remount,bind,ro", folder)
    return ["cupy", "triton", "inductor_library"]


@pytest.mark.parametrize(
    "breakage",
    [
        read_only_home,
        no_account,
        no_account_and_no_home,
        full_home,
        noexec,
        file_in_the_way,
        headers_of_another_user,
        entries_of_another_user,
        empty_variables,
        no_temp_folder,
    ],
)
def test_it_fails_on_stock_works_with_gpuguard_and_stays_warm(site, breakage):
    steps = breakage(site)
    assert list(site.use(*steps)) == steps
    before = site.files(".so", ".cubin")
    assert site.use("install", *steps) == {}
    built = site.files(".so", ".cubin")
    assert built.keys() > before.keys()
    assert site.use("install", *steps) == {}
    assert site.files(".so", ".cubin") == built


def test_a_cache_still_moves_after_its_library_is_imported(site):
    site.make("home/.cupy/kernel_cache")
    site.remount(site.home, "ro")
    rounds = f"print([outcome(step) == 'ok' for step in {IN_HOME}])"
    done = site.run("-c", "\n".join([STEPS, rounds, "install()", rounds]))
    assert done.stdout.splitlines() == [str([False] * 3), str([True] * 3)]


@pytest.mark.skipif(not ORACLE, reason="needs a CUDA build of torch 2.14")
def test_torchs_kernel_folder_is_created_and_not_redirected(site):
    site.env["PYTORCH_KERNEL_CACHE_PATH"] = wanted = site.folder / "not" / "yet"
    assert site.use("torch_kernels")
    assert "Specified kernel cache directory could not be created" in site.stderr
    assert site.use("install", "torch_kernels") == {}
    assert site.stderr == ""
    assert site.install()["torch_kernels"] == ("ok", wanted)


def test_torch_works_for_a_uid_with_no_account(site):
    site.lose_account()
    unguarded = ["draft_export"] * (paths.torch_version() >= (2, 13))
    assert re.search("uid not found|No username", str(site.use(*unguarded or ["inductor_library"])))
    assert site.use("install", "inductor_library", "optimizer", *unguarded) == {}
    assert site.install()["inductor"] == ("ok", site.temp / f"torchinductor_uid_{NO_ACCOUNT}")


def test_with_nothing_writable_it_warns_once_and_goes_on(site):
    # torch imports dill if it can, and dill needs a temp folder even for that.
    script(site.make("packages"), "import sys; sys.modules['dill'] = None", name="sitecustomize.py")
    site.env["PYTHONPATH"] = site.folder / "packages"
    for folder in ("/var/tmp", "/dev/shm", "/tmp", site.folder):
        site.remount(folder, "ro")
    assert "cupy" in site.use("optimizer", "cupy")
    assert site.use("install", "cupy", "optimizer") == {}
    assert site.stderr.count("GuardWarning") == 1
    assert "GPUGUARD_CACHE_DIR" in site.stderr
    states = {name: state for name, (state, _) in site.install().items()}
    assert [states[name] for name in ("torch_kernels", "cupy", "cuda_driver", "triton")] == ["off"] * 3 + ["broken"]
