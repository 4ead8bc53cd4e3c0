"""use_caches.py STEP...: makes real libraries fill their caches with no GPU, and prints each step's error or "ok"."""

import ctypes
import gc
import json
import os
import subprocess
import sys
import types

ANSWER = os.path.join(os.path.dirname(__file__), "answer.cpp")
gc.disable()  # a quarter of the time that torch takes to import


def install():
    import gpuguard

    gpuguard.install()


def triton_source():
    import triton
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def fill(pointer):
        tl.store(pointer, 1.0)

    return fill


def triton():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime import build

    kernel = triton.compile(ASTSource(triton_source(), {"pointer": "*fp32"}), target=GPUTarget("cuda", 90, 32))
    if hasattr(build, "compile_module_from_src"):  # as it builds its launchers
        definition = 'static PyModuleDef d = {PyModuleDef_HEAD_INIT, "stub"};'
        entry = "PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&d); }"
        build.compile_module_from_src(f"#include <Python.h>\n{definition}\n{entry}", "stub")
    return kernel


def extension():
    from torch.utils.cpp_extension import load

    load("answer", [ANSWER], is_python_module=False)


def optimizer():
    import torch

    torch.optim.SGD([torch.zeros(1)], lr=0.1)


def inductor_library():
    """Builds and loads through Inductor's cache, in a third of the time that torch.compile takes."""
    import torch._inductor.config as config
    from torch._inductor.codecache import CppCodeCache

    config.cpp.vec_isa_ok, config.compile_threads = False, 1
    assert CppCodeCache.load('extern "C" int answer() { return 42; }').answer() == 42


def draft_export():
    """It has one of the calls to getpass.getuser() that torch 2.14 does not guard."""
    from torch.export._draft_export import CaptureStructuredTrace

    with CaptureStructuredTrace():
        pass


def inductor():
    import torch
    import torch._inductor.config as config

    config.cpp.vec_isa_ok, config.compile_threads = False, 1
    assert torch.compile(lambda x: x * 2 + 1)(torch.ones(1)).item() == 3


def torch_kernels():
    """Asks torch's own get_cache_dir, which has a symbol but is not exported."""
    import torch

    library = os.path.realpath(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so"))
    search = 'nm -p "$0" | grep -m1 " _ZN2at4cuda3jit13get_cache_dirB5cxx11Ev$"'
    offset = int(subprocess.run(["sh", "-c", search, library], capture_output=True, check=True).stdout.split()[0], 16)
    with open("/proc/self/maps") as lines:
        base = next(int(line.split("-")[0], 16) for line in lines if line.rstrip().endswith(library))
    optional_string = (ctypes.c_uint64 * 5)()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(base + offset)(optional_string)
    assert optional_string[4] & 0xFF, "torch has no kernel cache"


def cupy(source='extern "C" __global__ void fill(int* x) { *x = 1; }'):
    """NVRTC and the disk cache are real. Only loading the result needs a GPU."""
    from cupy.cuda import compiler

    module = types.SimpleNamespace(load=lambda cubin: None, _set_mapping=lambda mapping: None)
    compiler.function = types.SimpleNamespace(Module=lambda: module)
    compiler._get_arch = lambda: "80"
    compiler._get_arch_for_options_for_nvrtc = lambda arch=None: ("-arch=sm_80", "cubin")
    compiler._compile_module_with_cache(source, (), arch="80")


def jitify():
    """Empty headers cut the warm-up from minutes to seconds. The handling of its cache file is unchanged."""
    from cupy._core import core
    from cupy.cuda import jitify

    headers = """cooperative_groups.h cooperative_groups/memcpy_async.h cuda_fp16.h cuda/barrier
        cupy/cuda_workaround.h cub/block/block_reduce.cuh cub/block/block_load.cuh""".split()
    for header in headers:
        os.makedirs(os.path.dirname(path := os.path.join("include", header)), exist_ok=True)
        open(path, "w").close()
    extra = ("-arch=compute_80", f"-I{os.path.abspath('include')}")  # or it asks the driver
    core.assemble_cupy_compiler_options = lambda options: options + extra
    jitify._init_module()


def unknown_version():
    """As in a CuPy that was built from its sdist. The Windows wheel has a git hash here."""
    from cupy.cuda import jitify

    jitify.get_build_version = lambda: "<unknown>"


def cupy_callback():
    """Building a callback needs a GPU, so another library stands in its folder."""
    from cupy.fft import _callback

    os.makedirs(folder := _callback.get_cache_dir(), exist_ok=True)
    if not os.path.exists(path := os.path.join(folder, "cupy_callback_0.so")):
        subprocess.run(["g++", "-shared", "-o", path, ANSWER], check=True)
    ctypes.CDLL(path)


def numba():
    """The function lies in the working folder, so the test decides whether its __pycache__ can be written."""
    sys.path.insert(0, os.getcwd())
    from jitted import double

    assert double(21) == 42


def warp():
    import warp as wp

    globals()["wp"] = wp

    @wp.kernel
    def fill(values: wp.array(dtype=float)):
        values[wp.tid()] = 1.0

    wp.launch(fill, 1, [values := wp.zeros(1, device="cpu")], device="cpu")
    assert values.numpy()[0] == 1


def tilelang():
    import tilelang
    import tilelang.language as T

    globals()["T"] = T

    @T.prim_func
    def fill(values: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            values[0] = 1.0

    tilelang.compile(fill, target="c", execution_backend="cython")


def flashinfer():
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "8.0"
    from flashinfer import jit

    if "CUDA_HOME" in os.environ:  # it links against the toolkit, and against a driver of which it uses nothing
        subprocess.run(["g++", "-shared", "-o", "libcuda.so", "-xc++", os.devnull], check=True)
        os.environ["FLASHINFER_EXTRA_LDFLAGS"] = f"-L{os.getcwd()}"
        jit.gen_jit_spec("answer", [ANSWER]).build_and_load()


def vllm():
    """As its backend does before it compiles. The rest of that needs a model and a GPU."""
    from vllm import envs
    from vllm.compilation.compiler_interface import initialize_inductor_cache

    initialize_inductor_cache(os.path.join(envs.VLLM_CACHE_ROOT, "torch_compile_cache"))
    inductor_library()


def no_compiler(*args, **kwargs):
    raise RuntimeError("this image has no compiler")


def triton_with_no_compiler():
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime import build

    CUDABackend.make_cubin = build._build = no_compiler
    triton()


def cupy_with_no_compiler():
    """CuPy still asks NVRTC for its version, and preprocesses an empty file, to make the entry's key."""
    from cupy.cuda import compiler

    compiler.compile_using_nvrtc = compiler._compile_using_nvrtc_no_warning = no_compiler
    cupy()


def inductor_library_with_no_compiler():
    """Inductor still asks the compiler for its version, to make the entry's key."""
    from torch._inductor import codecache, cpp_builder

    cpp_builder.CppBuilder.build = codecache.compile_file = no_compiler
    inductor_library()


def warp_with_no_compiler():
    from warp._src import build

    build.build_cpu = no_compiler
    warp()


def tilelang_with_no_compiler():
    from tilelang.jit.kernel import JITKernel

    JITKernel._compile_and_create_adapter = no_compiler
    tilelang()


def outcome(step):
    try:
        globals()[step]()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "ok"


if __name__ == "__main__":
    print(json.dumps({step: outcome(step) for step in sys.argv[1:]}), flush=True)
