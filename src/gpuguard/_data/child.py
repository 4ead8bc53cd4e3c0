"""Runs the user's dataset code in a forked child that shares no file, socket or GPU with the job. Linux only."""

import contextlib
import gc
import os
import pickle
import select
import signal
import stat
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

Result = TypeVar("Result")

_OPEN_FILES = "/proc/self/fd"
AVAILABLE = sys.platform == "linux" and os.path.isdir(_OPEN_FILES)


def run(work: Callable[[], Result], seconds: float) -> Result | None:
    """None if the child cannot start, dies or takes too long. If `work` raises, so does this."""
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as cleanup:
        try:
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            try:
                if not (child := os.fork()):
                    _serve(work, writer, seconds)
            finally:
                os.close(writer)
        except (OSError, RuntimeError):  # no memory, no descriptor, or Python is shutting down
            return None
        cleanup.callback(_end, child)
        poll = select.poll()
        poll.register(reader)
        if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
            return None
        try:
            with open(reader, "rb", closefd=False) as pipe:
                result, failure = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            return None
    if failure:
        raise RuntimeError(f"the search for the sample raised {failure.splitlines()[-1]}") from RuntimeError(failure)
    return cast("Result | None", result)


def _end(child: int) -> None:
    with contextlib.suppress(ChildProcessError, ProcessLookupError):  # the job may reap children itself
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(work: Callable[[], object], writer: int, seconds: float) -> NoReturn:
    answer: tuple[object, str | None]
    try:
        _isolate(writer, seconds)
        try:
            with _NoGpu() if torch.cuda.is_initialized() else contextlib.nullcontext():
                answer = work(), None
        except Exception:
            answer = None, traceback.format_exc()[-4000:]
        os.write(writer, pickle.dumps(answer))
    finally:
        os._exit(0)  # runs no exit handler, and flushes no buffer


def _isolate(keep: int, seconds: float) -> None:
    import resource  # not on Windows

    gc.freeze()  # the job's garbage has finalizers, which delete files and stop workers
    # The job's handlers save checkpoints. The alarm ends this process even if the job is gone.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for descriptor in set(map(int, os.listdir(_OPEN_FILES))) - {keep}:
        _unshare(descriptor)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  # a notebook's are not files
    torch.set_num_threads(1)  # OpenMP's threads did not come along


def _unshare(descriptor: int) -> None:
    """A readable file is opened again, read-only and with an offset of its own. Anything else becomes /dev/null."""
    import fcntl  # not on Windows

    try:
        kind, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:  # the listing's own
        return
    own = None
    if (stat.S_ISREG(kind) or stat.S_ISDIR(kind)) and not flags & os.O_WRONLY:
        with contextlib.suppress(OSError):
            own = os.open(f"{_OPEN_FILES}/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    own = os.open(os.devnull, os.O_RDWR) if own is None else own
    os.dup2(own, descriptor)
    os.close(own)


class _NoGpu(TorchFunctionMode):
    """torch refuses to make a GPU tensor after a fork, but not to use one that a dataset already holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for each in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(each, torch.Tensor) and not each.is_cpu:
                    raise RuntimeError("a forked process cannot use the GPU")
        return func(*args, **kwargs or {})
