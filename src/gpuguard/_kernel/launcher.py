"""Launches the fused kernel on one device.

`Launcher.run` is on the path of every check, so all that can be prepared for it is kept in a `LaunchState`.
"""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from pathlib import Path
from typing import NamedTuple

from .._cuda import driver
from . import layout
from .layout import ELEMENT_TYPES, FIRST_RESULT, LATEST_LAUNCH, LAUNCH_WORD, KernelResult, Operand, Test
from .result_buffer import ResultBuffer, allocate_mapped_words, allocate_result_buffers

PTX = Path(__file__).with_name("check.ptx")

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_STATES_PER_ALLOCATION = 64
_RING_CAPACITY = 14  # This is the most that `read_if_mapped` can copy at once.
# ctypes would otherwise convert each number anew at each call.
_as_c_argument = functools.cache(c_int.from_param)


class KernelError(RuntimeError):
    """The driver reported no error, but the kernel did not do its job."""


class Capturing(Exception):
    """The stream is being captured in a CUDA graph, so nothing can sync with it."""


class ForeignContext(Exception):
    """torch is working in a context of the program's own, and the kernel is loaded in the primary one."""


class LaunchState:
    """What one launch owns until its result has been read: its packed arguments, and a buffer for that result."""

    def __init__(self, buffer: ResultBuffer) -> None:
        self.buffer = buffer
        self.result_words = memoryview(buffer.words).cast("B").cast("q")
        #: False if the arguments name some other buffer.
        self.uses_own_buffer = True
        #: The number of its latest launch.
        self.launch = 0
        self.arguments = ctypes.create_string_buffer(layout.ARGUMENTS_SIZE)
        self.argument_words = memoryview(self.arguments).cast("B").cast("q")
        self.kernel_parameters = (c_void_p * 1)(ctypes.addressof(self.arguments))
        #: The arguments of cuLaunchKernel that come before the stream.
        self.configuration: tuple[object, ...] = ()
        # The driver writes its answers to these.
        self.current_context = c_void_p()
        self.current_context_pointer = byref(self.current_context)
        self.capture_mode_pointer = byref(c_int(driver.RELAXED_CAPTURE))

    def result(self) -> KernelResult | None:
        """Return the bad value that the launch found, if any. The launch must have finished.

        The buffer is never cleared. Launches are numbered instead, so that an old result is not taken for a new one.
        """
        words = self.result_words
        if words[LATEST_LAUNCH] != self.launch:
            raise KernelError("the kernel was launched but did not run")
        return layout.unpack_result(words[FIRST_RESULT:].tolist()) if words[FIRST_RESULT] == self.launch else None


class Launcher:
    def __init__(self, device: int) -> None:
        self.device = device
        self.context = driver.primary_context(device)
        #: The states that no launch owns.
        self.free_states: list[LaunchState] = []
        self._launch_numbers = itertools.count(1)
        self._discard_buffers: dict[int, ResultBuffer] = {}
        with driver.inside(self.context):
            module = driver.pointer("cuModuleLoadData", PTX.read_bytes())
            self._function = c_void_p.from_param(driver.pointer("cuModuleGetFunction", module, b"gpuguard_check").value)
            #: Setting up uses this stream, because a sync with one of the program's could hang a pipeline.
            self.own_stream = driver.pointer("cuStreamCreate", _NON_BLOCKING)
            #: It takes the results of the launches that nobody syncs with.
            (self.ring,) = allocate_result_buffers(1, _RING_CAPACITY, self.own_stream)

        library = driver.library()
        self._launch_kernel = library.cuLaunchKernel
        self._synchronize = library.cuStreamSynchronize
        # These two only touch thread-local state, so they are not worth releasing the GIL for.
        holding_the_gil = ctypes.PyDLL(library._name)
        self._get_context = holding_the_gil.cuCtxGetCurrent
        self._swap_capture_mode = holding_the_gil.cuThreadExchangeStreamCaptureMode

    def _take_state(self) -> LaunchState:
        try:
            return self.free_states.pop()
        except IndexError:
            with driver.inside(self.context):
                first, *others = map(LaunchState, allocate_result_buffers(_STATES_PER_ALLOCATION, 1, self.own_stream))
            self.free_states += others
            return first

    def discard_buffer(self, stream: int) -> ResultBuffer:
        """Return a buffer that nobody reads, for a launch whose only purpose is its sanitized copy."""
        if stream not in self._discard_buffers:
            self._discard_buffers[stream] = self._take_state().buffer
        return self._discard_buffers[stream]

    def is_usable(self) -> bool:
        """Return False while this thread is in another context on the same device."""
        current = c_void_p()
        self._get_context(byref(current))
        return current.value == self.context.value or not driver.foreign_context(self.device)

    def pack(self, operands: Sequence[Operand], buffer: ResultBuffer | None = None, site: int = 0) -> LaunchState:
        """Return a state that checks the operands in one launch. The caller hands it back to `free_states`.

        A result goes to the state's own buffer unless another is given. Only a launch with another can be captured in a
        CUDA graph, since a replay would write to a state that has been handed back.
        """
        state = self._take_state()
        state.uses_own_buffer = buffer is None
        buffer = buffer or state.buffer
        layout.HEADER.pack_into(state.arguments, 0, buffer.address, 0, site, buffer.scratch_address, buffer.capacity)
        blocks = threads = 0
        for index, (address, copy_address, description) in enumerate(operands):
            offset = 8 * layout.address_word(index)
            layout.OPERAND.pack_into(state.arguments, offset, address, copy_address, description.packed)
            blocks = max(blocks, description.blocks)
            threads = max(threads, description.threads)
        grid_block_and_shared_memory = (blocks, len(operands), 1, threads, 1, 1, 0)
        state.configuration = (self._function, *map(_as_c_argument, grid_block_and_shared_memory))
        return state

    def run(self, state: LaunchState, stream: int, sync: bool) -> bool:
        """Launch a packed state. Return False if it has synced, and the kernel did not confirm that all is well."""
        self._get_context(state.current_context_pointer)
        if state.current_context.value != self.context.value:
            if driver.foreign_context(self.device):
                raise ForeignContext
            with driver.inside(self.context):
                return self.run(state, stream, sync)

        state.launch = state.argument_words[LAUNCH_WORD] = launch = next(self._launch_numbers)
        # The default stream, which is 0, cannot be captured.
        if stream and state.uses_own_buffer and driver.is_capturing(stream):
            raise Capturing
        handle = c_void_p(stream) if stream else None
        error = self._launch_kernel(*state.configuration, handle, state.kernel_parameters, None)
        if error:
            raise driver.DriverError("cuLaunchKernel", error)
        if not sync:
            return True

        # In the default capture mode, a sync would invalidate a graph that another thread is capturing.
        swap_capture_mode = self._swap_capture_mode
        try:
            swap_capture_mode(state.capture_mode_pointer)  # Ctrl-C can arrive just after this call, but not before it.
            error = self._synchronize(handle)
        finally:
            swap_capture_mode(state.capture_mode_pointer)
        if error:
            raise driver.DriverError("cuStreamSynchronize", error)
        words = state.result_words
        return words[LATEST_LAUNCH] == launch and words[FIRST_RESULT] != launch

    def record(self, stream: int, operands: Sequence[Operand], site: int, ring: ResultBuffer | None = None) -> int:
        """Launch without a sync, and return the launch's number. Any result goes to the ring."""
        state = self.pack(operands, ring or self.ring, site)
        self.run(state, stream, sync=False)
        self.free_states.append(state)
        return state.launch

    def check(self, stream: int, operands: Sequence[Operand]) -> KernelResult | None:
        """Launch and sync, and return a bad value if there is one."""
        state = self.pack(operands)
        try:
            self.run(state, stream, sync=True)
        except Capturing:
            self.free_states.append(state)
            raise
        # After any other error the launch may still be running, so its state is never used again.
        result = state.result()
        self.free_states.append(state)
        return result


# The test that the kernel must pass on each device before its answers are believed.


class _Case(NamedTuple):
    """An array in which the last value is bad, and no other that the stride reaches."""

    test: Test
    dtype: str
    struct_format: str
    values: tuple[float, ...]
    #: The lowest and the highest valid value, and the ignored one.
    valid: tuple[float, float, int | None]
    #: What the sanitized copy must hold, if one is made.
    sanitized: tuple[int, ...] = ()
    stride: int = 1


_CASES = (
    _Case(Test.RANGE, "int32", "i", (-5, 77, 4, 77, -6), (-5, 4, None), (-5, 4, 0), stride=2),
    _Case(Test.RANGE, "int64", "q", (0, -100, 9, 2**32), (0, 9, -100), (0, -100, 9, -100)),
    _Case(Test.RANGE, "uint8", "B", (0, 150, 156), (0, 150, -100), (0, 150, -100)),
    _Case(Test.OFFSETS, "int64", "q", (0, 2, 1), (0, 5, None), (0, 5, 5)),
    _Case(Test.RANGE, "float16", "e", (-0.0, 1.0, math.nan), (0, 1, None)),
    _Case(Test.ROWS, "float32", "f", (0.5, -0.0), (0, 0, None)),
)
#: Each case has this many words for its values, and as many for its copy.
_WORDS = 4
_SITE = 7


def _operand(case: _Case, tag: int, address: int, length: int) -> Operand:
    """Describe the first `length` values of a case, as a column unless they are offsets."""
    shape = (length,) if case.test is Test.OFFSETS else (length, 1)
    strides = None if case.stride == 1 else (case.stride, 1)
    copy_width = 8 if case.sanitized else 0
    description = layout.describe(case.test, tag, ELEMENT_TYPES[case.dtype], shape, strides, *case.valid, copy_width)
    return Operand(address, address + 8 * _WORDS if case.sanitized else 0, description)


def _require(is_right: bool) -> None:
    if not is_right:
        raise KernelError("the kernel gave a wrong answer in its known-answer test")


def verify(launcher: Launcher) -> None:
    """Raise KernelError unless the kernel finds each bad value, copies rightly, and passes the good values."""
    stream = launcher.own_stream.value or 0
    with driver.inside(launcher.context):
        words, start_address = allocate_mapped_words(2 * _WORDS * len(_CASES))
        good, bad = [], []
        for tag, case in enumerate(_CASES):
            first_word = 2 * _WORDS * tag
            length = len(case.values[:: case.stride])
            struct.pack_into(f"{len(case.values)}{case.struct_format}", words, 8 * first_word, *case.values)
            good.append(_operand(case, tag, start_address + 8 * first_word, length - 1))
            bad.append(_operand(case, tag, start_address + 8 * first_word, length))
            result = launcher.check(stream, [bad[tag]])
            _require(result is not None and (result.tag, result.position[0]) == (tag, length - 1))
            _require(tuple(words[first_word + _WORDS :][: len(case.sanitized)]) == case.sanitized)

        (ring,) = allocate_result_buffers(1, 2, launcher.own_stream)
        launcher.record(stream, [good[1], bad[0]], _SITE, ring)
        _require(launcher.check(stream, good) is None)
        _, recorded = ring.peek()
        _require([(result.site, result.value) for result in recorded] == [(_SITE, _CASES[0].values[-1])])
