"""Headers and compilers that a build lacks, and libraries that cannot be loaded."""

import re

from ..._text import printable
from ..cupy_wheels import right_wheel
from ..error_evidence import Evidence, normalize
from .entry import Entry, Kind, Text

_NOT_FOUND = "no such file or directory|not open source file|cannot open include file|not found"
_CUDA_HEADER = (
    r"(?<!\w)((cuda|cublas|cudnn|cusparse|cusolver|curand|cufft|nccl|nvrtc)\w*|vector_types|mma|crt/\w+)\.h(pp)?\b"
    r"|\b(cub|thrust|cuda/std)/[\w./]+|nv/target"
)
_NVIDIA = r"cuda|cublas|cudnn|cusparse|cusolver|curand|cufft|cufile|cupti|nccl|nvrtc|nvjitlink|nvshmem|nvtoolsext"
_DRIVER_LIBRARY = r"libcuda\.so|-lcuda\b|nvcuda\.dll"
_GPU_LIBRARY = rf"\b(lib)?({_NVIDIA}|torch_|c10)[\w-]*\.(so|dll)"
_PACKAGE = re.compile(r"/(?:site|dist)-packages/(?!torch/|nvidia/)(\w+)")
#: torch gives each extension that it builds a folder of the same name.
_BUILT_EXTENSION = re.compile(
    r"""(?:^|: |["'])(?P<folder>(?P<parent>(?:/|[A-Za-z]:\\)[^"':\n]*)[/\\](?P<name>\w+))"""
    r"[/\\](?P=name)(?:_v\d+)*\.(?:so|pyd)\b",
    re.MULTILINE,
)
#: A project may have a folder that is named torch_extensions too, but not with these levels around it.
_TORCHS_OWN_FOLDER = re.compile(r"/\.cache/torch_extensions$|/torch_extensions/(cache/)?py3\d+t?_[\w.-]+$")

#: Triton and torch.compile need them at run time.
INSTALL_PYTHON_HEADERS = "Install this Python's headers, as python3.X-dev or python3-devel, or use one that has them."


def _stale_build(evidence: Evidence) -> str | None:
    """Return what to remove if torch compiled the failing library. Only a folder in its cache may go as a whole."""
    built = _BUILT_EXTENSION.search(f"{evidence.line}\n{evidence.traceback}")
    if built:
        parent = normalize(built["parent"])
        if _TORCHS_OWN_FOLDER.search(parent) or parent == normalize(evidence.variable("TORCH_EXTENSIONS_DIR")):
            return f"its entry of the torch_extensions cache, `{printable(built['folder'], 1000)}`"
    if any(path.endswith("utils/cpp_extension.py") for path in evidence.frames[:3]):
        # A build_directory may hold the user's sources too.
        return "its .so and .o files from torch_extensions, TORCH_EXTENSIONS_DIR or its build_directory"
    return None


def _loading_advice(usual_advice: str) -> Text:
    """Return the advice on a library that fails to load. If it is the driver's, or torch built it, pip is no help."""

    def advice(evidence: Evidence) -> str:
        if re.search(_DRIVER_LIBRARY, evidence.text):
            return (
                "That one comes with the NVIDIA driver. Check nvidia-smi, and that the container has --gpus all. If "
                "only libcuda.so.1 exists, link libcuda.so to it."
            )
        if stale := _stale_build(evidence):
            return f"torch compiled this extension earlier, for other libraries. Remove {stale}, and it is built again."
        if evidence.comes_from_cupy and "version `glibc" not in evidence.text:
            return f"{right_wheel(evidence)} Keep that CUDA's libraries on {{library_path}}, and no other's."
        package = _PACKAGE.search(evidence.text)
        return usual_advice.replace("{package}", package[1] if package else "the package that needs it")

    return advice


_MISSING_LIBRARY = Entry(
    "library not found",
    "cannot open shared object file|unable to load any of|could not load library|could not locate"
    "|is not found or cannot be loaded|nvrtc: error: failed to open|cupy failed to load",
    "A library that a GPU package needs could not be found. The line names it.",
    _loading_advice(
        "Install a build of {package} for your torch and its CUDA, with its dependencies. If the library is "
        "installed, add its folder to {library_path}."
    ),
    must_match=_GPU_LIBRARY,
    must_not_match="undefined symbol|link time reference|libnccl-",  # NCCL's plugins are optional
)

_MISSING_TOOLKIT = Entry(
    "CUDA toolkit missing",
    "cuda_home environment variable is not set|cuda_home does not exist|/nvcc: not found|/nvcc: no such file"
    "|nvcc: command not found|/bin/nvcc'|could not find nvcc",
    "An extension or a kernel is compiled with nvcc, which cannot be found.",
    "CUDA_HOME must name a CUDA toolkit in the version of torch.version.cuda, before torch is imported.",
    cupy_advice="Install the CUDA toolkit in the version of CuPy's wheel, and point CUDA_PATH at it.",
    must_match="cuda_home|not found|no such file",
)

_MISSING_HEADERS = Entry(
    "CUDA headers missing",
    _NOT_FOUND,
    "A kernel is compiled at run time, and the CUDA headers that it includes cannot be found.",
    "Install the CUDA toolkit in the version of torch.version.cuda, as a container's `devel` image has it, and point "
    "CUDA_HOME at it.",
    cupy_advice=lambda evidence: f"{right_wheel(evidence)} Point CUDA_PATH at a toolkit of that version.",
    must_match=rf"(error|file)\W.*({_CUDA_HEADER})",
    printed=True,
)

ENTRIES = (
    Entry(
        "Python headers missing",
        _NOT_FOUND,
        "A compiler needs Python's headers, as Triton's does at run time, and they are not installed.",
        f"{INSTALL_PYTHON_HEADERS} An embedded Python on Windows needs a full one's `include` and `libs` folders.",
        must_match=r"\b(python|pyconfig)\.h\b",
        printed=True,
    ),
    _MISSING_HEADERS,
    # CuPy raises these before it compiles.
    _MISSING_HEADERS._replace(
        phrases="failed to auto-detect cuda root directory|failed to find cuda headers", must_match="", printed=False
    ),
    _MISSING_TOOLKIT,
    # A build runs nvcc through /bin/sh, and fails without it. A batch script that asks for nvcc's version goes on.
    _MISSING_TOOLKIT._replace(must_match="/bin/sh: .*(not found|no such file)", printed=True),
    Entry(
        "CUDA toolkit mismatch",
        "mismatches the version that was used to compile",
        "An extension is compiled with an nvcc of another major version than torch's CUDA.",
        "Point CUDA_HOME at a toolkit in the version of torch.version.cuda, or install a torch for this toolkit.",
        must_match="detected cuda version",
    ),
    Entry(
        "ninja missing",
        "ninja is required to load",
        "torch builds extensions with ninja, which is not on PATH.",
        "Run `pip install ninja`, and activate the environment, so that its programs are on PATH.",
    ),
    Entry(
        "compiler missing",
        "failed to find c compiler|failed to find c++ compiler|no working c++ compiler found|compiler: cl is not found",
        "Triton and torch.compile need a C and C++ compiler at run time, and there is none.",
        "Install your system's C and C++ compilers, or name them in CC and CXX.",
    ),
    Entry(
        "Triton cannot compile",
        "returned non-zero exit status",
        "Triton could not compile its launcher. Usually Python's headers or libcuda.so are missing.",
        "Read the compiler's own message, above the traceback. `gpuguard doctor` checks the headers.",
        must_match=r"cuda_utils\.|__triton_launcher|triton/backends/nvidia/include",
        kind=Kind.SYMPTOM,
    ),
    _MISSING_LIBRARY,
    _MISSING_LIBRARY._replace(
        phrases="libcuda.so cannot found|cannot find -lcuda|not found in the system path|failure finding",
        must_match=rf"-lcuda|lib({_NVIDIA})|({_NVIDIA})[\w*]*\.dll",
        printed=True,
    ),
    _MISSING_LIBRARY._replace(
        phrases="[winerror 126]|[winerror 127]|dll load failed",
        cause="A DLL that a GPU package needs is missing, or has another version than it was built for.",
        advice=_loading_advice(
            "Install the Visual C++ runtime, and a build of that package for your torch and CUDA. Take other CUDA "
            "versions out of PATH."
        ),
        must_match=f"/torch|cupy|flash_attn|xformers|triton|{_GPU_LIBRARY}",
        or_raised_in=True,
    ),
    Entry(
        "library mismatch",
        "undefined symbol",
        "An extension is for another version of torch than the installed one.",
        _loading_advice("Install a build of {package} for this torch, or rebuild it with no cached wheel."),
        must_match=r"symbol: _z\w*?(3c10|2at|5torch|6caffe2)",
    ),
    Entry(
        "library mismatch",
        "undefined symbol|with link time reference|cudnn version incompatibility",
        "Two CUDA libraries of different versions were loaded together.",
        _loading_advice(
            "Take other CUDA, cuDNN and NCCL versions out of {library_path}. Reinstall torch with its dependencies."
        ),
        must_match=rf"symbol: _*({_NVIDIA})|({_NVIDIA})[\w-]*\.so|cudnn version",
    ),
    Entry(
        "MKL too new",
        "undefined symbol: ijit_",
        "This build of torch needs a symbol that MKL dropped in version 2024.1.",
        "Install mkl==2024.0, or a newer torch from pip.",
    ),
    Entry(
        "system library too old",
        "version `glibc",
        "A compiled GPU package needs a newer libstdc++ or glibc than the one that was loaded.",
        _loading_advice(
            "For GLIBCXX, update libstdc++, in the conda environment if there is one. For GLIBC, use an older "
            "build of the package, or build it on this machine."
        ),
        must_match=r"\(required by .*(torch|triton|cuda|cupy|flash|xformers|vllm|bitsandbytes)[^/]*(/[^/]*){0,4}\.so",
    ),
)
