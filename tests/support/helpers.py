import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[2]
BUG = "This is a bug in gpuguard"
INSTALL = "import gpuguard; gpuguard.install()\n"
# Stock torch can abort if the interpreter exits while autograd's GPU thread is still tidying up.
LINGER = "import time; time.sleep(0.3)\n"
# Spares Inductor its test builds and its worker processes.
QUICK = "import torch._inductor.config as config; config.cpp.vec_isa_ok = False; config.compile_threads = 1\n"


def run(*command, env=None, status=0, faults=False, **options):
    """`env` adds to this process's variables; None removes one. A `status` of None accepts any."""
    variables = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    options = {"encoding": "utf-8", "errors": "replace", "timeout": 800, **options}
    done = subprocess.run(list(map(str, command)), env=variables, capture_output=True, **options)
    assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert faults or BUG not in str(done.stderr), done.stderr
    return done


def script(folder, *parts, name="train.py"):
    path = Path(folder, name)
    path.write_text("".join(textwrap.dedent(part).strip("\n") + "\n" for part in parts), encoding="utf-8")
    return path


def python(*parts, **options):
    return run(sys.executable, "-c", "\n".join(map(textwrap.dedent, parts)), **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "gpuguard", *arguments, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def flat(text):
    """Undo line wrapping."""
    return " ".join(str(text).split())


def notes(error):
    return getattr(error, "__notes__", [])


@contextlib.contextmanager
def caught_warnings():
    """Yields a list that holds the warnings' texts after the block."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", r".*use of fork\(\) may lead", DeprecationWarning)  # Python 3.12
        yield texts
    texts += [str(warning.message) for warning in caught]


#: Ways to break the kernel: a pattern in its PTX, and the replacement.
SABOTAGE = {
    "never says ran": (r"st\.volatile\.global\.u64\s+\[%rd\d+\], %rd\d+;", ""),
    "never says bad": (r"st\.volatile\.global\.u64[^;]+;(\s+\S+:\s+ret;)", r"\1"),
    "compares wrongly": (r"setp\.(g|l)t\.s64(\s+%p\d+, %rd\d+, %rd\d+)", r"setp.\1t.u64\2"),
}


def sabotaged(ptx, name, folder):
    text, count = re.subn(*SABOTAGE[name], ptx.read_text())
    assert count
    return script(folder, text, name="check.ptx")


def require(condition, reason):
    """For what CI provides, and a developer's machine may lack."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def is_at_least(package, version):
    return bool(importlib.util.find_spec(package)) and Version(importlib.metadata.version(package)) >= Version(version)


def needs_version(package, version):
    return pytest.mark.skipif(not is_at_least(package, version), reason=f"needs {package} {version}")


CAN_SANITIZE = is_at_least("torch", "2.9")
sanitizes = needs_version("torch", "2.9")


def build_torch_extension(source, folder):
    """Compile C++ that calls torch into a shared library in the folder, and return its path."""
    import torch

    require(shutil.which("g++"), "needs g++")
    (root,), library = torch.__path__, folder / "extension.so"
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    options = [abi, f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    run("g++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", *options, "-o", library, input=source)
    return library
