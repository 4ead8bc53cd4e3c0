"""Recognises an exception that one of the program's signal handlers raised.

Python runs a handler in the middle of whatever code is running. So a timeout's exception may seem to come from
gpuguard, or from reading a sample, and code that catches Exception must let it through.
"""

import functools
import signal
import traceback
from types import CodeType, FrameType, FunctionType, MethodType


def comes_from_signal_handler(error: BaseException) -> bool:
    """Return whether the error's traceback passes through a signal handler."""
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # The first frame is the one that caught the error. It may itself be running below a handler.
    next(frames, None)
    return any(frame.f_code in installed or _was_given_its_caller(frame) for frame in frames)


def pass_on_signal(error: BaseException) -> None:
    """Raise an error that has just been caught again, if it is a signal handler's."""
    # Asking is slow. An error that came straight from C code has no frame below the one that caught it.
    if error.__traceback__ and error.__traceback__.tb_next and comes_from_signal_handler(error):
        raise error


class ignoring:
    """Acts as `contextlib.suppress`, but passes on a signal handler's exception. A `TimeoutError` is an `OSError` too.

    A generator would not do. From Python 3.12 on it forms a cycle with the error, which keeps the whole stack alive.
    """

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        # An error that names a file is the system's, and asking is slow.
        return bool(getattr(error, "filename", None)) or not comes_from_signal_handler(error)


def _code_of(handler: object) -> CodeType | None:
    if isinstance(handler, FunctionType):
        return handler.__code__
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    if isinstance(handler, MethodType):
        return _code_of(handler.__func__)
    call = type(handler).__call__
    return call.__code__ if isinstance(call, FunctionType) else None


def _was_given_its_caller(frame: FrameType) -> bool:
    """Recognise a handler that has uninstalled itself. It was passed the frame that it interrupted."""
    if frame.f_back is None or str(frame.f_globals.get("__name__")).partition(".")[0] == "gpuguard":
        return False
    for value in frame.f_locals.values():
        arguments = value if type(value) is tuple else (value,)  # A tuple may be its *args.
        if any(argument is frame.f_back for argument in arguments):
            return True
    return False
