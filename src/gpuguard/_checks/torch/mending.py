"""Runs a loss or a lookup on a mended copy of its indices, for deferred mode and for `tolerate`.

This hook lies above autograd, so that autograd saves the copy. With a copy made lower down, backward
would get the original, and several of its kernels write out of bounds with no assert.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import has_torch_function

from ..._errors import OutOfRangeError
from ..._guard import Guard, GuardStatus
from ..._settings import Settings
from ..._torch_compat import DispatchKey, in_backward, keys_after, keyset_identity
from ..inbox import Inbox
from ..kernel import Kernel
from ..kernel.launcher import Capturing
from . import operators, training
from .barrier import Barrier
from .eager import Check, is_inherited
from .guards import CheckingGuard
from .hooks import Hook, Hooks, Spot, Threads
from .modes import Arguments, Mode
from .operators import Operator
from .rules import Rule


class _Mend(Check):
    #: Its mode is over, but a checkpoint may still run a mended call again.
    retired = False

    def __init__(self, op: Operator, rule: Rule, mode: Mode, guard: Guard, barrier: Barrier) -> None:
        super().__init__(op, rule, mode, guard)
        self._barrier = barrier

    def run(self, frame: FrameType | None, args: Arguments) -> Arguments | OutOfRangeError | None:
        """The arguments to use, or the error to raise. None leaves the call to the check below autograd."""
        recomputing = in_backward()
        if not (training.is_recomputing() if recomputing else not self.retired and training.backward_will_come()):
            return None
        if has_torch_function(args) or not (bounds := self.rule.read(args, {})):
            return None
        mode, device = self.mode, args[0].get_device()
        try:
            if recomputing:
                return mode.mend_again(self, bounds, args, device)
            if mode.inbox.backlog.is_full:
                self._barrier.settle(everyone=False)
            return mode.mend(self, self.locate(mode.inbox, frame, bounds), frame, bounds, args, device)
        except Capturing:
            return None
        except OutOfRangeError as earlier:
            return earlier


class _MendingHook(Hook):
    def kernel(self, op: Operator, key: Any, threads: Threads) -> Callable[..., Any]:
        call, identity = torch.library.get_kernel(op.overload, key).call_boxed, keyset_identity()
        below = keys_after(DispatchKey.AutogradOther).remove(DispatchKey.ADInplaceOrView)
        ours, routes = DispatchKey.BackendSelect, dict[object, tuple[Any, bool]]()
        current_frame, is_finalizing = sys._getframe, sys.is_finalizing

        def mending_operator(keys: Any, *args: Any) -> Any:
            try:
                checked, plain = routes[identity(keys)]
            except KeyError:  # a mode, a subclass or a tracer would come next, and must not see a copy
                checked = keys.remove(ours)
                plain = (checked & below).highestPriorityTypeId().name in ("CPU", "CUDA")
                routes[identity(keys)] = checked, plain
            thread, mended = threads.state, None
            was_inside = thread.inside
            try:
                if was_inside:
                    return call(checked, *args)
                for check in self.checks if plain and not is_finalizing() else ():
                    thread.inside = True
                    try:
                        mended = check.run(current_frame().f_back, args)
                    except Exception as fault:
                        check.harmless(fault)
                if mended is None:
                    thread.inside = False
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
                thread.inside, mended = was_inside, None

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
