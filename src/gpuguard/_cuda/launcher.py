"""Launches the fused kernel on one device."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from . import driver, layout
from .layout import Recorded, Region

PTX = Path(__file__).with_name("check.ptx")

_PORTABLE_AND_MAPPED = 3
_MULTIPROCESSOR_COUNT = 16
_SLOTS_A_PAGE = 256
_WARP, _BLOCK, _ELEMENTS_A_THREAD, _BLOCKS_A_MULTIPROCESSOR = 32, 256, 4, 8
_SMALL, _ELEMENTS_A_BLOCK = _WARP * _ELEMENTS_A_THREAD, _BLOCK * _ELEMENTS_A_THREAD
_OPERANDS_AT = tuple(range(layout.HEADER.size, layout.ARGUMENTS_SIZE, layout.OPERAND.size))
_pack_header, _pack_operand, _read_slot = layout.HEADER.pack_into, layout.OPERAND.pack_into, layout.SLOT.unpack


class KernelError(RuntimeError):
    """The driver reported no error, but the kernel did not do its job."""


def mapped_words(count: int) -> tuple[Any, int]:
    """Zeroed host memory that kernels can write, and its address for them.

    It is never freed, and it is not torch's, whose pinned memory may be merely registered.
    """
    host = driver.pointer("cuMemHostAlloc", c_size_t(8 * count), _PORTABLE_AND_MAPPED)
    ctypes.memset(host, 0, 8 * count)
    address = driver.pointer("cuMemHostGetDevicePointer_v2", host, 0).value
    return (c_int64 * count).from_address(host.value or 0), address or 0


class Mailbox:
    """Holds the first finding of the launches that nobody waits for. It outlives the context."""

    def __init__(self, stream: int) -> None:
        self._words, self.address = mapped_words(layout.MAILBOX_WORDS)
        self.latch = driver.pointer("cuMemAlloc_v2", c_size_t(4)).value
        self.clear(stream)

    def clear(self, stream: int) -> None:
        self._words[0] = 0
        driver.call("cuMemsetD8Async", c_void_p(self.latch), 0, c_size_t(4), c_void_p(stream))
        driver.call("cuStreamSynchronize", c_void_p(stream))

    def read(self) -> Recorded | None:
        return layout.unpack_mailbox(self._words[:]) if self._words[0] else None


class _Call:
    """What one check owns while it runs: its arguments, its slot, and room for the driver's answers."""

    def __init__(self, slot: Any, slot_address: int) -> None:
        self.slot, self.slot_address, self.token = slot, slot_address, 0
        self.arguments = ctypes.create_string_buffer(layout.ARGUMENTS_SIZE)
        self.parameters = (c_void_p * 1)(ctypes.addressof(self.arguments))
        self.context, self.capturing, self.mode = c_void_p(), c_int(), c_int(driver.RELAXED_CAPTURE)
        self.to_context, self.to_capturing, self.to_mode = map(byref, (self.context, self.capturing, self.mode))


class Launcher:
    def __init__(self, device: int, stream: int) -> None:
        self.context = driver.primary_context(device)
        self._context_address = self.context.value
        self._idle: list[_Call] = []
        with driver.inside(self.context):
            module = driver.pointer("cuModuleLoadData", PTX.read_bytes())
            self._function = driver.pointer("cuModuleGetFunction", module, b"gpuguard_check")
            self._add_slots()
            #: By whether torch's kernel asserts. A finding that the job survives must not hide a fatal one.
            self.mailboxes = {True: Mailbox(stream), False: Mailbox(stream)}
        handle = driver.integer("cuDeviceGet", device)
        processors = driver.integer("cuDeviceGetAttribute", _MULTIPROCESSOR_COUNT, handle)
        self._max_blocks = processors * _BLOCKS_A_MULTIPROCESSOR

        library = driver.library()
        self._launch, self._wait = library.cuLaunchKernel, library.cuStreamSynchronize
        self._is_capturing = library.cuStreamIsCapturing
        # These only touch thread-local state, so they are not worth giving up the GIL for.
        quick = ctypes.PyDLL(library._name)
        self._get_context, self._swap_mode = quick.cuCtxGetCurrent, quick.cuThreadExchangeStreamCaptureMode

    def _add_slots(self) -> None:
        words, address = mapped_words(2 * _SLOTS_A_PAGE)
        for offset in range(0, 16 * _SLOTS_A_PAGE, 16):
            self._idle.append(_Call((c_int64 * 2).from_buffer(words, offset), address + offset))

    def launch(
        self, stream: int, regions: Sequence[Region], mailbox: Mailbox | None = None, token: int = 0
    ) -> bool | None:
        """Check the regions in one launch, and return whether they may be used.

        With a mailbox, nothing waits: the answer is True, and a finding arrives there with the token.
        Without one, the answer is None and nothing is launched if the stream is capturing.
        """
        # One flat function: between torch's operators, each Python call costs half a microsecond.
        try:
            call = self._idle.pop()
        except IndexError:
            with driver.inside(self.context):
                self._add_slots()
            return self.launch(stream, regions, mailbox, token)
        try:
            self._get_context(call.to_context)
            if call.context.value != self._context_address:
                with driver.inside(self.context):
                    return self.launch(stream, regions, mailbox, token)

            arguments, handle = call.arguments, c_void_p(stream) if stream else None
            if mailbox:
                _pack_header(arguments, 0, 0, token, mailbox.address, mailbox.latch)
            else:
                if stream:  # the default stream cannot be captured
                    if code := self._is_capturing(handle, call.to_capturing):
                        raise driver.DriverError("cuStreamIsCapturing", code)
                    if call.capturing.value:
                        return None
                # A new token each time, so the slot needs no clearing and a stale answer is never believed.
                token = call.token = call.token + 1
                _pack_header(arguments, 0, call.slot_address, token, 0, 0)

            rows, blocks, threads = 0, 1, _WARP
            for address, description, count in regions:
                _pack_operand(arguments, _OPERANDS_AT[rows], address, description)
                rows += 1
                if count > _SMALL:
                    blocks, threads = max(blocks, min(-(-count // _ELEMENTS_A_BLOCK), self._max_blocks)), _BLOCK
            if code := self._launch(self._function, blocks, rows, 1, threads, 1, 1, 0, handle, call.parameters, None):
                raise driver.DriverError("cuLaunchKernel", code)
            if mailbox:
                return True

            # An ordinary wait would invalidate a graph that another thread is capturing.
            self._swap_mode(call.to_mode)
            try:
                code = self._wait(handle)
            finally:
                self._swap_mode(call.to_mode)
            if code:
                raise driver.DriverError("cuStreamSynchronize", code)
            ran, bad = _read_slot(call.slot)
            if ran != token:
                raise KernelError("the kernel was launched but did not run")
            return bad != token  # type: ignore[no-any-return]
        finally:
            self._idle.append(call)
