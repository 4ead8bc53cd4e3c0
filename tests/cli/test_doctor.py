"""gpuguard doctor."""

import json
import os
import sys

import pytest
from helpers import cli, needs, run

from gpuguard._cli import doctor, machine

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def report(site, status):
    before = site.files()
    found = json.loads(site.run("-m", "gpuguard", "doctor", "--json", status=status).stdout)
    assert site.files() == before
    return found


@needs("torch", "triton", "cupy")
@linux
def test_it_names_each_damaged_file_and_its_command_removes_only_that(site):
    site.env["HOME"] = site.make("it's $(a) home")
    assert site.use("triton", "extension", "cupy") == {}
    healthy = report(site, 0)
    assert healthy["caches"]["triton"]["size"] > 1000
    assert healthy["torch"]["version"] in site.run("-m", "gpuguard", "doctor").stdout

    damaged = [*site.files(".cubin", ".so")]
    for path in damaged:
        os.truncate(path, path.stat().st_size // 2)
    damaged.append(site.make("it's $(a) home/.cache/torch/kernels") / "digamma_arch9.0_nvrtc13.0_sass\n_1")
    damaged.append(next(iter(site.files(".o"))).with_name("lock"))
    for path in damaged[-2:]:
        path.touch()
    found = [entry for cache in report(site, 1)["caches"].values() for entry in cache["damaged"]]
    assert {entry["path"] for entry in found} == set(map(str, damaged))

    for entry in found:
        run("bash", "-c", entry["command"])
    assert report(site, 0)["problems"] == []
    assert site.files(".o")
    assert site.use("triton", "extension", "cupy") == {}


@needs("cupy")
def test_it_says_where_a_broken_cache_would_go(site):
    (site.home / ".cupy").touch()
    row = report(site, 1)["caches"]["cupy"]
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
    site.env["PYTHONPATH"] = site.folder / "packages"
    assert any("pip uninstall" in problem and "cupy_cuda11x" in problem for problem in report(site, 1)["problems"])


@pytest.mark.simulator
@pytest.mark.parametrize(("watchdog", "words"), [(0, "off"), (1, "on for cuda:0")])
def test_it_shows_the_gpus_and_the_watchdog(watchdog, words):
    lines = cli("doctor", env={"SIMULATOR_WATCHDOG": watchdog or None}, status=None).stdout.splitlines()
    rows = dict(line.split(maxsplit=1) for line in lines[: lines.index("")])
    assert rows["watchdog"].startswith(words)
    assert "simulated" in rows["cuda:1"].lower()


@linux
@needs("torch")
def test_it_points_out_nfs(site, capfd):
    """No NFS server is at hand, so the table of mounts is replaced."""
    (mounts := site.folder / "mounts").write_text(f"root / ext4 rw 0 0\nserver:/home {site.home} nfs4 rw 0 0\n")
    site.mount("--bind", mounts, f"/proc/{os.getpid()}/mounts")
    os.environ |= {"HOME": str(site.home), "XDG_CACHE_HOME": str(site.home / ".cache")}
    assert machine.file_system(str(site.temp)) == "ext4"
    doctor.main([])
    assert "note: torch_extensions is on NFS" in capfd.readouterr().out


@pytest.mark.skipif(os.name != "nt", reason="runs on Windows, or with tools/wine.py")
def test_it_reads_the_tdr_settings(site):
    assert report(site, None)["watchdog"]["tdr"].keys() == {"TdrLevel", "TdrDelay", "TdrDdiDelay"}
