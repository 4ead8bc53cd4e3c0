"""Rebuild check.ptx from check.cu. With --check, change nothing and fail if it is stale.

The compiler is pinned, because a driver refuses PTX that is newer than itself: NVRTC 12.0's
loads on 525.60 and later. It is fetched with pip into a temporary folder. Linux on x86-64 only.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

NVRTC = "nvidia-cuda-nvrtc-cu12==12.0.140"
OPTIONS = (b"-arch=compute_50", b"-std=c++17")
SOURCE = Path(__file__).parents[1] / "src/gpuguard/_kernel/check.cu"


def compile_to_ptx(nvrtc: ctypes.CDLL, source: bytes) -> bytes:
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"check.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(fetch("ProgramLog").decode())
    return fetch("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "install", "-qq", "--target", folder, NVRTC], check=True)
        libraries = Path(folder, "nvidia/cuda_nvrtc/lib")
        ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.0"))
        ptx = compile_to_ptx(ctypes.CDLL(str(libraries / "libnvrtc.so.12")), SOURCE.read_bytes())
    shipped = SOURCE.with_suffix(".ptx")
    if not check:
        shipped.write_bytes(ptx)
    elif shipped.read_bytes() != ptx:
        sys.exit(f"{shipped.name} is stale. Run: python tools/build_ptx.py")
    print(f"{shipped.name} is up to date")


if __name__ == "__main__":
    main()
