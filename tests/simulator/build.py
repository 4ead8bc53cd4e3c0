"""Builds standin.cpp with g++, against the CUDA headers that pip installed."""

import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("standin.cpp")
OUTPUT = SOURCE.parents[2] / "build" / "simulator"


class Unavailable(Exception):
    """Says why the simulator cannot run here."""


def headers():
    if sys.platform != "linux":
        raise Unavailable("the simulator needs Linux")
    needs = importlib.metadata.requires("torch") or ()
    if not any(re.match(r"nvidia-.*cu13|cuda-toolkit.*==13", need) for need in needs):
        raise Unavailable("the simulator needs a CUDA 13 build of torch")
    folders = (Path(entry, "nvidia/cu13/include") for entry in sys.path)
    folder = next((f for f in folders if (f / "cuda.h").exists() and (f / "crt").exists()), None)
    if folder is None or not shutil.which("g++"):
        raise Unavailable("the simulator needs g++, and the CUDA headers of the `test` extra")
    return folder


def stubs(include):
    """Each call that standin.cpp leaves out says so, and returns "not supported"."""
    declarations = subprocess.run(
        ["g++", "-E", "-P", "-x", "c", f"-I{include}", "-"],
        input="#include <cuda.h>\n#include <cuda_runtime_api.h>\n",
        text=True, check=True, stdout=subprocess.PIPE,
    ).stdout  # fmt: skip
    names = sorted(set(re.findall(r"(?:CUresult|cudaError_t) +(cu\w+) *\(", declarations)))
    lines = (f'__attribute__((weak)) int {name}() {{ return simulator_missing("{name}"); }}' for name in names)
    return "\n".join(['extern "C" {', "int simulator_missing(const char*);", *lines, "}"])


def library():
    include = headers()
    inputs = b"".join(path.read_bytes() for path in (Path(__file__), SOURCE, include / "cuda.h"))
    path = OUTPUT / f"standin-{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    if not path.exists():
        OUTPUT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=OUTPUT) as work:
            Path(work, "stubs.cpp").write_text(stubs(include))
            # With this soname, dlopen("libcuda.so.1") finds the copy that is already loaded.
            options = [
                "-std=c++17",
                "-O1",
                "-fPIC",
                "-shared",
                "-Wl,-soname,libcuda.so.1,-Bsymbolic",
                "-pthread",
            ]
            command = ["g++", *options, f"-I{include}", SOURCE, "stubs.cpp", "-ldl", "-o", "standin.so"]
            subprocess.run(command, cwd=work, check=True)
            os.replace(Path(work, "standin.so"), path)
    return str(path)
