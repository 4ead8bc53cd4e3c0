"""gpuguard doctor."""

import importlib.metadata
import json
import os
import re
import sys
import sysconfig

import pytest
from helpers import cli, needs, run

from gpuguard._caches import probe
from gpuguard._cli import doctor

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def report(site):
    before = site.files()
    done = site.run("-m", "gpuguard", "doctor", "--json", status=None)
    found = json.loads(done.stdout)
    assert (done.returncode, site.files()) == (bool(found["problems"]), before)
    return found


def without_torch(site):
    """Spares the seconds of its import."""
    (site.make("packages/torch") / "__init__.py").write_text("raise ImportError")
    site.env["PYTHONPATH"] = site.folder / "packages"


@pytest.mark.slow
@needs("torch", "triton", "cupy")
@linux
def test_it_names_each_damaged_file_and_its_command_removes_only_that(site):
    site.env["HOME"] = site.make("it's $(a) home")
    assert site.use("triton", "extension", "cupy") == {}
    healthy = report(site)
    assert not [name for name, cache in healthy["caches"].items() if cache["problem"] or cache["damaged"]]
    assert healthy["caches"]["triton"]["size"] > 1000

    damaged = [path for path in site.files(".cubin", ".so") if ".cupy" not in path.parts]  # CuPy mends its own.
    for path in damaged:
        os.truncate(path, path.stat().st_size // 2)
    damaged.append(site.make("it's $(a) home/.cache/torch/kernels") / "digamma_arch9.0_nvrtc13.0_sass_1")
    damaged[-1].touch()
    found = [entry for cache in report(site)["caches"].values() for entry in cache["damaged"]]
    assert {entry["path"] for entry in found} == set(map(str, damaged))

    for entry in found:
        run("bash", "-c", entry["command"])
    assert report(site)["problems"] == healthy["problems"]
    assert site.files(".o")
    assert site.use("triton", "extension", "cupy") == {}


@needs("cupy")
def test_it_says_where_a_broken_cache_would_go(site):
    (site.home / ".cupy").touch()
    without_torch(site)
    row = report(site)["caches"]["cupy"]
    assert (row["state"], "not a folder" in row["problem"]) == ("broken", True)
    assert str(site.install()["cupy"][1]) == row["fallback"]


@pytest.mark.parametrize("ending", ["raise OSError('libcudnn is missing')", "import os; os._exit(9)"])
def test_it_works_with_a_torch_that_cannot_be_imported(site, ending):
    (site.make("packages/torch") / "__init__.py").write_text(ending)
    site.env["PYTHONPATH"] = site.folder / "packages"
    text = site.run("-m", "gpuguard", "doctor", status=1).stdout
    assert "problem: torch cannot be imported" in text
    assert ("libcudnn is missing" if "raise" in ending else "exit status 9") in text


def test_conflicting_cupy_distributions(site):
    for name in ("cupy_cuda11x", "cupy_cuda13x"):
        (site.make(f"packages/{name}-13.6.0.dist-info") / "METADATA").write_text(f"Name: {name}\nVersion: 13.6.0\n")
    without_torch(site)
    (site.make("cuda/lib64") / "libnvrtc.so.13").touch()
    site.env["CUDA_PATH"] = site.folder / "cuda"
    (problem,) = [problem for problem in report(site)["problems"] if "CuPy" in problem]
    assert re.search(r"pip uninstall .*cupy_cuda11x.*pip install cupy-cuda1[23]x", problem)


def test_no_secret_in_torchs_error_is_shown(site):
    (site.make("packages/torch") / "__init__.py").write_text("raise OSError('https://me:hunter2@host/a?sig=hunter2')")
    site.env["PYTHONPATH"] = site.folder / "packages"
    found = report(site)
    assert "host/a" in found["torch"]["error"]
    assert "hunter2" not in json.dumps(found)


@pytest.mark.simulator
def test_it_shows_the_gpus_and_the_watchdog():
    lines = cli("doctor", env={"SIMULATOR_WATCHDOG": 1}, status=None).stdout.splitlines()
    rows = dict(line.split(maxsplit=1) for line in lines[: lines.index("")])
    assert rows["watchdog"].startswith("on for cuda:0")
    assert "simulated" in rows["cuda:1"].lower()
    assert rows["torch"].startswith(importlib.metadata.version("torch"))
    assert not [line for line in lines if "cannot be used" in line]


@linux
@needs("triton", "nvidia.cu13")
def test_a_bare_container(site):
    site.mount("-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm")
    site.mount("-t", "tmpfs", "tmpfs", sysconfig.get_path("include"))
    site.env |= {"PATH": site.work, "CUDA_VISIBLE_DEVICES": ""}
    found = report(site)
    wanted = ["The GPU cannot be used", "need a C compiler", "Python.h, which is missing", "64 of 64 MiB"]
    assert [words in problem for words, problem in zip(wanted, found["problems"], strict=True)] == [True] * 4
    assert "sm_90" in found["torch"]["architectures"]


@pytest.mark.parametrize(
    ("torch", "driver", "words"),
    [
        ({}, {}, None),
        ({}, {"capabilities": ["8.9"]}, None),
        ({}, {"cuda": "12.2"}, None),  # drivers run later minor versions
        ({"architectures": ["sm_80", "compute_90"]}, {"capabilities": ["12.0"]}, None),
        ({}, {"capabilities": ["12.0"]}, "compute capability 12.0"),
        ({}, {"capabilities": ["6.1"]}, "compute capability 6.1"),
        ({"architectures": ["sm_100a", "compute_90a"]}, {"capabilities": ["10.3"]}, "compute capability 10.3"),
        ({}, {"cuda": "11.8"}, "the driver goes up to 11.8"),
        ({}, {"cuda": None, "gpus": []}, "no NVIDIA driver"),
        ({}, {"gpus": []}, "the driver shows none"),
        ({"cuda": None}, {}, "not a CUDA build"),
        ({"cuda": None}, {"cuda": None, "gpus": []}, None),
    ],
)
def test_whether_torch_can_use_the_gpu(torch, driver, words):
    found = doctor.find_problems(
        {
            "torch": {"version": "2.7.0", "cuda": "12.6", "architectures": ["sm_75", "sm_80", "sm_90"], **torch},
            "driver": {"cuda": "12.8", "gpus": ["a card"], "capabilities": ["9.0"], **driver},
            **{part: {} for part in ("cupy", "cuda_toolkits", "triton", "shared_memory", "caches")},
        }
    )
    assert [words in problem for problem in found] == ([True] if words else [])


@linux
@needs("torch")
def test_it_points_out_nfs(site, capfd):
    """No NFS server is at hand, so the table of mounts is replaced."""
    (mounts := site.folder / "mounts").write_text(f"root / ext4 rw 0 0\nserver:/home {site.home} nfs4 rw 0 0\n")
    site.mount("--bind", mounts, f"/proc/{os.getpid()}/mounts")
    os.environ |= {"HOME": str(site.home), "XDG_CACHE_HOME": str(site.home / ".cache")}
    assert probe.file_system(str(site.temp)) == "ext4"
    without_torch(site)
    os.environ["PYTHONPATH"] = str(site.env["PYTHONPATH"])
    doctor.main([])
    assert "note: torch_extensions is on NFS" in capfd.readouterr().out


@pytest.mark.skipif(os.name != "nt", reason="runs on Windows, or with tools/wine.py")
def test_it_reads_the_tdr_settings(site):
    assert report(site)["watchdog"]["tdr"].keys() == {"TdrLevel", "TdrDelay", "TdrDdiDelay"}
