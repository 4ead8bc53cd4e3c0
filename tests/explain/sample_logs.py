"""Lines and tracebacks from which the tests build their logs."""

ASSERT = "RuntimeError: CUDA error: device-side assert triggered"
THREAD = (
    "../aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: [0,0,0], "
    "thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."
)
THC_719 = (
    r"THCudaCheck FAIL file=..\aten\src\THC\THCCachingHostAllocator.cpp line=278 error=719 : unspecified launch failure"
)
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
NCCL = "[rank0]:[E ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"
WARNING = "UserWarning: Specified kernel cache directory could not be created! This disables kernel caching."

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB."
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
STEPS = "epoch 1 step 10 loss 0.71\nepoch 1 step 20 loss 0.69\nepoch 1 step 30 loss 0.64"
PACKAGES = "/opt/env/lib/python3.12/site-packages"


def caught(error, *files):
    """As a handler inside a function prints it."""
    frames = [
        f'  File "{name}", line 7, in step\n    result = function(batch)' for name in files or ["/home/a/train.py"]
    ]
    return "\n".join(["Traceback (most recent call last):", *frames, error])


def uncaught(error, *files):
    return caught(error, *files).replace("):\n", '):\n  File "/home/a/train.py", line 90, in <module>\n    main()\n', 1)


def prefixed(prefix, text):
    return "\n".join(prefix + line for line in text.split("\n"))
