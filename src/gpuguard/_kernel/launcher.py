"""Launches the fused kernel on one device."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from pathlib import Path

from .._cuda import driver
from . import layout
from .layout import FIRST_REPORT, LATEST_LAUNCH, LAUNCH_WORD, Region, Report
from .result_buffer import Mailbox, mailboxes

PTX = Path(__file__).with_name("check.ptx")

_NON_BLOCKING = 1
_SLOTS_AT_A_TIME = 64
_RING = 14  # reports; the most that fit 4,096 bytes
_converted = functools.cache(c_int.from_param)  # ctypes would otherwise convert each number at each call


class KernelError(RuntimeError):
    """The driver reported no error, but the kernel did not do its job."""


class Capturing(Exception):
    """The stream is being captured in a graph, so nothing can wait for it."""


class Slot:
    """What one check owns until it has been answered: a mailbox, its arguments, and room for the driver's answers."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self.launch, self.reports_here = mailbox, 0, True
        self.arguments = ctypes.create_string_buffer(layout.ARGUMENTS_SIZE)
        self.words, self.argument_words = (
            memoryview(each).cast("B").cast("q") for each in (mailbox.words, self.arguments)
        )
        self.parameters = (c_void_p * 1)(ctypes.addressof(self.arguments))
        self.capturing, self.mode = c_int(), c_int(driver.RELAXED_CAPTURE)
        self.to_capturing, self.to_mode = byref(self.capturing), byref(self.mode)
        #: cuLaunchKernel's arguments before the stream, and all of them for the default stream.
        self.grid: tuple[object, ...] = ()
        self.on_default_stream: tuple[object, ...] = ()

    def report(self) -> Report | None:
        """Once the launch has finished. Launches are numbered, so a stale answer is never believed."""
        words = self.words
        if words[LATEST_LAUNCH] != self.launch:
            raise KernelError("the kernel was launched but did not run")
        return layout.unpack_report(words[FIRST_REPORT:].tolist()) if words[FIRST_REPORT] == self.launch else None


class Launcher:
    def __init__(self, device: int) -> None:
        self.device, self.context = device, driver.primary_context(device)
        self._numbers = itertools.count(1)
        #: The slots that no check owns.
        self.idle: list[Slot] = []
        #: Whether a check has come from outside the device's context. Until one does, a repeated launch need not ask.
        self._has_strayed = False
        self._bins: dict[int, Mailbox] = {}
        with driver.inside(self.context):
            module = driver.pointer("cuModuleLoadData", PTX.read_bytes())
            self._function = c_void_p.from_param(driver.pointer("cuModuleGetFunction", module, b"gpuguard_check").value)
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

    def _is_current(self) -> bool:
        self._get_context(byref(current := c_void_p()))
        return current.value == self.context.value

    def pack(self, regions: Sequence[Region], ring: Mailbox | None = None, site: int = 0) -> Slot:
        """A slot that checks the regions in one launch. The caller puts it back in `idle` when it has its answer.

        A report goes to the slot, unless a ring is given. Only a launch with a ring can be captured.
        """
        try:
            slot = self.idle.pop()
        except IndexError:
            slot = self._new_slot()
        self._has_strayed = self._has_strayed or not self._is_current()
        mailbox, slot.reports_here = ring or slot.mailbox, not ring
        layout.HEADER.pack_into(slot.arguments, 0, mailbox.address, 0, site, mailbox.scratch, mailbox.capacity)
        blocks = threads = 0
        for index, (address, copy, facts) in enumerate(regions):
            layout.OPERAND.pack_into(slot.arguments, 8 * layout.address_word(index), address, copy, facts.packed)
            blocks, threads = max(blocks, facts.blocks), max(threads, facts.threads)
        slot.grid = self._function, *map(_converted, (blocks, len(regions), 1, threads, 1, 1, 0))
        slot.on_default_stream = *slot.grid, None, byref(slot.parameters), None
        return slot

    def run(self, slot: Slot, stream: int, wait: bool) -> bool:
        """Returns False if it has waited, and the answer is not that all is well."""
        if self._has_strayed and not self._is_current():
            with driver.inside(self.context):
                return self.run(slot, stream, wait)
        slot.launch = slot.argument_words[LAUNCH_WORD] = number = next(self._numbers)
        if stream:
            handle = c_void_p(stream)
            code = slot.reports_here and self._is_capturing(handle, slot.to_capturing)
            if not code and slot.reports_here and slot.capturing.value:
                raise Capturing
            code = code or self._launch(*slot.grid, handle, slot.parameters, None)
        else:  # it cannot be captured
            handle, code = None, self._launch(*slot.on_default_stream)
        if code:
            if self._is_current():
                raise driver.DriverError("cuLaunchKernel", code)
            self._has_strayed = True  # the driver refuses a launch from any other context
            return self.run(slot, stream, wait)
        if not wait:
            return True
        swap_mode, synchronize = self._swap_mode, self._wait
        swap_mode(slot.to_mode)  # an ordinary wait would invalidate a graph that another thread is capturing
        try:
            code = synchronize(handle)
        finally:
            swap_mode(slot.to_mode)
        if code:
            raise driver.DriverError("cuStreamSynchronize", code)
        return slot.words[LATEST_LAUNCH] == number != slot.words[FIRST_REPORT]

    def launch(
        self, stream: int, regions: Sequence[Region], *, ring: Mailbox | None = None, site: int = 0, wait: bool = False
    ) -> Slot:
        slot = self.pack(regions, ring, site)
        try:
            self.run(slot, stream, wait)
        except Capturing:
            self.idle.append(slot)
            raise
        return slot

    def check(self, stream: int, regions: Sequence[Region]) -> Report | None:
        """Launch, and wait for the answer."""
        slot = self.launch(stream, regions, wait=True)
        report = slot.report()
        self.idle.append(slot)
        return report
