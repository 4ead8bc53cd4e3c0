"""Looks inside the running simulator, and makes it misbehave."""

import contextlib
import ctypes
import types

from . import _native
from ._native import lib


def counters():
    """Totals so far: driver_launches, aten_ops, runtime_launches, waits, copies, memsets."""
    return {name: getattr(_native.counters, name) for name, _ in _native.Counters._fields_}


@contextlib.contextmanager
def count():
    """`with count() as n: ...` leaves in n.waits, n.copies, ... what the block added."""
    before, added = counters(), types.SimpleNamespace()
    try:
        yield added
    finally:
        vars(added).update({name: total - before[name] for name, total in counters().items()})


def started():
    """Whether anything has initialised the driver."""
    return bool(lib.simulator_started())


def contexts():
    """The devices that have a primary context."""
    return [device for device in range(8) if lib.simulator_has_context(device)]


def current_context():
    """The device whose context is current on this thread, or None."""
    device = lib.simulator_current()
    return None if device < 0 else device


def inject_fault(code=719):
    """Act as if a running kernel had faulted: the next wait fails, and so does all that follows."""
    lib.simulator_fault(code, b"")


def fail_next(call, code):
    """Make the next use of one API call fail, as in fail_next("cuModuleLoadData", 221)."""
    lib.simulator_fail_next(call.encode(), code)


def settle():
    """Let the GPU catch up, as time would: late writes land and faults surface. Not a wait."""
    lib.simulator_settle()


def leave_unwritten(tensor, stream):
    """Act as if the kernel that writes a tensor were still queued on a stream. Until it has run, a read gives NaN."""
    data = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)
    lib.simulator_write_late(stream.cuda_stream, tensor.data_ptr(), data, len(data))


def set_stuck(stuck):
    """Act as if some other stream were waiting for a peer. A wait for the whole device fails, where it would hang."""
    lib.simulator_set_stuck(stuck)


def run_driver_kernels(enabled):
    """With False, a launch only counts and reports "ran", in native code. For timing the host."""
    _native.set_hook("simulator_on_launch", _native.on_launch if enabled else None)


def close_context(device=0):
    """As numba.cuda.close() does."""
    assert lib.cuDevicePrimaryCtxReset_v2(device) == 0


@contextlib.contextmanager
def own_context(device=0):
    """Work in a context that is not the device's primary one, as after cuCtxCreate."""
    assert lib.simulator_push_own_context(device) == 0
    try:
        yield
    finally:
        lib.cuCtxPopCurrent_v2(None)
