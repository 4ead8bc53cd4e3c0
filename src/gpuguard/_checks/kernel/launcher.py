"""Launches the fused kernel on one device."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from pathlib import Path

from ..._cuda import driver
from . import layout
from .layout import FIRST_REPORT, LATEST_LAUNCH, Region, Report
from .mailbox import Mailbox, mailboxes

PTX = Path(__file__).with_name("check.ptx")

_NON_BLOCKING = 1
_SLOTS_AT_A_TIME = 64
_RING = 14  # reports; the most that fit 4,096 bytes
_pack_header, _pack_operand = layout.HEADER.pack_into, layout.OPERAND.pack_into
_HEADER_SIZE, _OPERAND_SIZE = layout.HEADER.size, layout.OPERAND.size


class KernelError(RuntimeError):
    """The driver reported no error, but the kernel did not do its job."""


class Capturing(Exception):
    """The stream is being captured in a graph, so nothing can wait for it."""


class Slot:
    """What one check owns until it has been answered: a mailbox, its arguments, and room for the driver's answers."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self.words, self.launch = mailbox, mailbox.words, 0
        self.arguments = ctypes.create_string_buffer(layout.ARGUMENTS_SIZE)
        self.parameters = (c_void_p * 1)(ctypes.addressof(self.arguments))
        self.context, self.capturing, self.mode = c_void_p(), c_int(), c_int(driver.RELAXED_CAPTURE)
        self.to_context, self.to_capturing, self.to_mode = map(byref, (self.context, self.capturing, self.mode))

    def has_begun(self) -> bool:
        # Launches are numbered, so a mailbox needs no clearing and a stale answer is never believed.
        return self.words[LATEST_LAUNCH] == self.launch  # type: ignore[no-any-return]

    def report(self) -> Report | None:
        """Once the launch has finished."""
        words = self.words
        if words[LATEST_LAUNCH] != self.launch:
            raise KernelError("the kernel was launched but did not run")
        return layout.unpack_report(words[FIRST_REPORT:]) if words[FIRST_REPORT] == self.launch else None


class Launcher:
    def __init__(self, device: int) -> None:
        self.device, self.context = device, driver.primary_context(device)
        self._context_address = self.context.value
        self._numbers = itertools.count(1)
        #: The slots that no check owns.
        self.idle: list[Slot] = []
        self._bins: dict[int, Mailbox] = {}
        with driver.inside(self.context):
            module = driver.pointer("cuModuleLoadData", PTX.read_bytes())
            self._function = driver.pointer("cuModuleGetFunction", module, b"gpuguard_check")
            #: For setting up. A wait for one of the program's streams could hang a pipeline.
            self.own_stream = driver.pointer("cuStreamCreate", _NON_BLOCKING)
            #: For the launches that nobody waits for.
            (self.ring,) = mailboxes(1, _RING, self.own_stream)

        library = driver.library()
        self._launch, self._wait = library.cuLaunchKernel, library.cuStreamSynchronize
        self._is_capturing = library.cuStreamIsCapturing
        # These only touch thread-local state, so they are not worth giving up the GIL for.
        quick = ctypes.PyDLL(library._name)
        self._get_context, self._swap_mode = quick.cuCtxGetCurrent, quick.cuThreadExchangeStreamCaptureMode

    def _new_slot(self) -> Slot:
        with driver.inside(self.context):
            first, *others = map(Slot, mailboxes(_SLOTS_AT_A_TIME, 1, self.own_stream))
        self.idle += others
        return first

    def bin(self, stream: int) -> Mailbox:
        """A mailbox that nobody reads."""
        if stream not in self._bins:
            self._bins[stream] = (self.idle.pop() if self.idle else self._new_slot()).mailbox
        return self._bins[stream]

    def launch(
        self, stream: int, regions: Sequence[Region], *, ring: Mailbox | None = None, site: int = 0, wait: bool = False
    ) -> Slot:
        """Check the regions in one launch. The caller puts the slot back in `idle` when it has its answer.

        A report goes to the slot, unless a ring is given. Only a launch with a ring can be captured.
        """
        # One flat function: between torch's operators, each Python call costs half a microsecond.
        try:
            slot = self.idle.pop()
        except IndexError:
            slot = self._new_slot()
        self._get_context(slot.to_context)
        if slot.context.value != self._context_address:
            self.idle.append(slot)
            with driver.inside(self.context):
                return self.launch(stream, regions, ring=ring, site=site, wait=wait)

        handle = c_void_p(stream) if stream else None
        if stream and not ring:  # the default stream cannot be captured
            if code := self._is_capturing(handle, slot.to_capturing):
                raise driver.DriverError("cuStreamIsCapturing", code)
            if slot.capturing.value:
                self.idle.append(slot)
                raise Capturing

        arguments, mailbox = slot.arguments, ring or slot.mailbox
        slot.launch = number = next(self._numbers)
        _pack_header(arguments, 0, mailbox.address, number, site, mailbox.scratch, mailbox.capacity)
        rows = blocks = threads = 0
        for address, copy, (packed, _, its_blocks, its_threads) in regions:
            _pack_operand(arguments, _HEADER_SIZE + rows * _OPERAND_SIZE, address, copy, packed)
            rows += 1
            blocks = its_blocks if its_blocks > blocks else blocks
            threads = its_threads if its_threads > threads else threads
        if code := self._launch(self._function, blocks, rows, 1, threads, 1, 1, 0, handle, slot.parameters, None):
            raise driver.DriverError("cuLaunchKernel", code)

        if wait:  # an ordinary wait would invalidate a graph that another thread is capturing
            self._swap_mode(slot.to_mode)
            try:
                code = self._wait(handle)
            finally:
                self._swap_mode(slot.to_mode)
            if code:
                raise driver.DriverError("cuStreamSynchronize", code)
        return slot

    def check(self, stream: int, regions: Sequence[Region]) -> Report | None:
        """Launch, and wait for the answer."""
        slot = self.launch(stream, regions, wait=True)
        report = slot.report()
        self.idle.append(slot)
        return report
