"""Runs a loss or a lookup on a mended copy of its indices, for deferred mode and for `tolerate`.

This hook lies above autograd, so that autograd saves the copy. With a copy made lower down, backward
would get the original, and several of its kernels write out of bounds with no assert.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.overrides import has_torch_function

from .._cuda.driver import DriverError
from .._dispatch.hooks import Hook, Hooks, Spot, Threads
from .._errors import OutOfRangeError
from .._guard import Guard, GuardStatus
from .._kernel.launcher import Capturing, Launcher
from .._kernel.loader import Kernel
from .._ranges import ruled_operators as operators
from .._ranges.async_findings import CallSite, Inbox
from .._ranges.eager import Check, is_inherited
from .._ranges.eager_guards import CheckingGuard
from .._ranges.launch_cache import Plan
from .._ranges.policy import Arguments, Mode
from .._ranges.range_check import Bounds, Shapes
from .._ranges.ruled_operators import Operator
from .._ranges.rules import Rule
from .._settings import Settings
from .._torch_compat import DispatchKey, backward_id, keys_after, keyset_identity, without_dispatch_modes
from . import training
from .backward_sync import Barrier
from .deferred_call import deferring_plan


class _Mend(Check):
    #: Its mode is over, but a checkpoint may still run a mended call again.
    retired = False
    #: Whether its latest forward call could have had a copy.
    _was_plain = False

    def __init__(self, op: Operator, rule: Rule, mode: Mode, guard: Guard, barrier: Barrier) -> None:
        super().__init__(op, rule, mode, guard)
        self._barrier = barrier

    def new_plan(
        self, launcher: Launcher, site: CallSite, bounds: Bounds, shapes: Shapes | None, args: Arguments
    ) -> Plan | None:
        return deferring_plan(self.rule, self.mode, launcher, site, bounds, shapes, args)

    def run(self, frame: FrameType | None, args: Arguments, on_gpu: bool) -> Arguments | OutOfRangeError | None:
        """The arguments to use, or the error to raise. None leaves the call to the check below autograd."""
        if again := backward_id() != -1:
            if not training.is_recomputing():
                return None
        elif self.retired or not (is_grad_enabled() or training.backward_will_come()):
            return None
        else:
            self._was_plain = True
        if has_torch_function(args):
            return None
        mode = self.mode
        try:
            if mode.inbox.backlog.is_full:
                self._barrier.settle(everyone=False)
            if on_gpu and mode.defers and (plan := self.plan_for(frame, args)):
                try:
                    if mended := plan.mended(frame, args, again):
                        return mended  # type: ignore[no-any-return]
                except DriverError as error:
                    self.checker.blame(error)
            if not (bounds := self.rule.read(args, {})):
                return None
            if again:
                return mode.mend_again(bounds, args)
            return mode.mend(self, self.locate(mode.inbox, frame, bounds), bounds, args, args[0].get_device())
        except Capturing:
            return None
        except OutOfRangeError as earlier:
            return earlier

    def run_observed(
        self, frame: FrameType | None, args: Arguments, on_gpu: bool
    ) -> Arguments | OutOfRangeError | None:
        """A mode, a subclass or a transform must not see a copy, unless a checkpoint's first run had one."""
        if backward_id() == -1:
            self._was_plain = False
        if not self._was_plain:
            return None
        with without_dispatch_modes():
            return self.run(frame, args, on_gpu)


class _MendingHook(Hook):
    def kernel(self, op: Operator, key: Any, threads: Threads) -> Callable[..., Any]:
        call, identity = torch.library.get_kernel(op.overload, key).call_boxed, keyset_identity()
        below = keys_after(DispatchKey.AutogradOther).remove(DispatchKey.ADInplaceOrView)
        ours, routes = DispatchKey.BackendSelect, dict[object, tuple[Any, bool]]()
        outer_frame, is_finalizing, on_gpu = sys._getframe, sys.is_finalizing, key == DispatchKey.AutogradCUDA

        def mending_operator(keys: Any, *args: Any) -> Any:
            try:
                checked, plain = routes[identity(keys)]
            except KeyError:
                checked = keys.remove(ours)
                # Or else a mode, a subclass or a transform comes next.
                plain = (checked & below).highestPriorityTypeId().name in ("CPU", "CUDA")
                routes[identity(keys)] = checked, plain
            thread, mended = threads.state, None
            was_inside, was_unmended = thread.inside, thread.unmended
            try:
                if was_inside:
                    return call(checked, *args)
                plain = plain and not was_unmended  # torch.func comes here again for each of its levels
                for check in () if is_finalizing() else self.checks:
                    thread.inside = True
                    try:
                        frame = outer_frame(1)
                    except ValueError:  # one of torch's own threads
                        frame = None
                    try:
                        mended = check.run(frame, args, on_gpu) if plain else check.run_observed(frame, args, on_gpu)
                    except Exception as fault:
                        check.harmless(fault)
                if mended is None:
                    thread.inside, thread.unmended = False, not plain
                    return call(keys, *args)
                if isinstance(mended, OutOfRangeError):
                    raise mended
                thread.covered = None
                try:
                    return call(checked, *mended)
                except (IndexError, RuntimeError, ValueError) as refusal:
                    if mended is not args and not is_inherited(refusal):
                        check.mode.inbox.backlog.withdraw(mended[1])
                    raise
            except BaseException as passing:  # the traceback should end where it would without gpuguard
                passing.__traceback__ = passing.__traceback__ and passing.__traceback__.tb_next
                raise
            finally:
                thread.inside, thread.unmended, mended = was_inside, was_unmended, None

        return mending_operator


class MendingGuard(CheckingGuard):
    def __init__(self, hooks: Hooks, kernel: Kernel, inbox: Inbox) -> None:
        super().__init__(hooks, kernel, inbox)
        self.barrier = Barrier(inbox, self)
        self._claimed: dict[Spot, Sequence[_Mend]] = {}

    def start(self, settings: Settings) -> None:
        if not hasattr(torch.library, "get_kernel"):
            self.fail(
                f"it needs torch 2.9 or later, and this is {torch.__version__}",
                "Targets and ids are checked as in strict mode, and none is tolerated.",
            )
            return
        mode = self.mode(settings)
        self.barrier.put_up() if mode.mends("embeddings", on_gpu=True) else self.barrier.take_down()
        self._claimed = {
            (_MendingHook, op, key): [_Mend(op, rule, mode, self, self.barrier)]
            for op in operators.mendable()
            for rule in op.rules
            for key, on_gpu in ((DispatchKey.AutogradCUDA, True), (DispatchKey.AutogradCPU, False))
            if rule.is_in(settings.checks) and mode.mends(rule.group, on_gpu)
        }
        self.hooks.claim(self, self._claimed)

    def stop(self) -> None:
        self.barrier.take_down()
        for (check,) in self._claimed.values():
            check.retired = True
        if not self.inbox.has_mended and not self.inbox.backlog.lanes:
            super().stop()

    def status(self) -> GuardStatus:
        names = sorted({check.rule.group for (check,) in self._claimed.values()})
        return GuardStatus("active", f"{' and '.join(names) or 'no operators'} can run on a mended copy")
