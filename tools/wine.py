"""Run the tests that need no fork on Windows CPython under Wine, with torch's CPU build for Windows.

Needs wine (Debian: wine and wine64), micromamba and pip. The rig takes 3 GB, and is built once.
Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON = "3.11"
WHEELS = """cupy-cuda12x==13.0.0 numpy==1.26.4 nvidia-cuda-nvrtc-cu12==12.3.107 nvidia-cuda-runtime-cu12==12.3.101
    pytest colorama hypothesis platformdirs tqdm typing-extensions wrapt
    filelock fsspec jinja2 networkx setuptools sympy""".split()
# pip would choose torch's dependencies for Linux, so the last line above lists them, and torch is installed alone.
TORCH = "torch==2.14.1"
CONTENTS = " ".join([*WHEELS, TORCH])
FOR_WINDOWS = ["--platform=win_amd64", f"--python-version={PYTHON}", "--only-binary=:all:", "--no-compile"]


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def pip_install(target: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "-qq", "--upgrade", f"--target={target}"]
    subprocess.run([*command, *arguments], check=True)


def build(rig: Path, packages: Path, variables: dict[str, str]) -> None:
    shutil.rmtree(rig / "python", ignore_errors=True)
    create = ["micromamba", "create", "-qy", "--platform=win-64", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "-p", rig / "python", f"python={PYTHON}"], check=True)
    pip_install(packages, *FOR_WINDOWS, *WHEELS)
    pip_install(packages, *FOR_WINDOWS, "--no-deps", TORCH)
    for package in ("cuda_nvrtc", "cuda_runtime"):  # CuPy 13 wants them laid out as a toolkit
        shutil.copytree(packages / "nvidia" / package, rig / "cuda", dirs_exist_ok=True)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=variables, check=True)
    (rig / "ready").write_text(CONTENTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rig", type=Path, default=Path.home() / ".cache" / "gpuguard-dev" / "wine")
    options, for_pytest = parser.parse_known_args()
    if missing := [tool for tool in ("wine", "micromamba") if not shutil.which(tool)]:
        parser.error(f"install {' and '.join(missing)} first")
    rig = options.rig.absolute()
    packages = rig / "python" / "Lib" / "site-packages"
    variables = {
        "HOME": str(Path.home()),
        "PATH": os.environ["PATH"],
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(rig / "prefix"),
        "WINEDEBUG": "-all",
        # With Wine's own C++ runtime, torch crashes after it has raised an exception. Python brings Microsoft's.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;msvcp140,vcruntime140,vcruntime140_1,ucrtbase=n,b",
        "KMP_AFFINITY": "disabled",  # Wine lacks the call with which torch's OpenMP looks up the processors.
        "WINEPATH": ";".join(map(windows_path, [rig / "cuda" / "bin", rig / "python" / "Library" / "bin"])),
        "CUDA_PATH": windows_path(rig / "cuda"),
    }
    if not (rig / "ready").exists() or (rig / "ready").read_text() != CONTENTS:
        build(rig, packages, variables)
    pip_install(packages, "--no-deps", str(ROOT))
    command = ["wine", rig / "python" / "python.exe", "-m", "pytest", "-p", "no:cacheprovider", *for_pytest]
    # Under Wine, Python cannot start if a standard stream is a file or is closed, so they are pipes.
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as tests:
        for line in tests.stdout:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
