"""The hook that runs a loss or a lookup on a sanitized copy of its indices, at the dispatcher's Autograd keys.

The copy must be made before autograd saves the operator's inputs. Otherwise backward would read the bad originals, and
several of its kernels write out of bounds with no assert.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import is_grad_enabled
from torch.overrides import has_torch_function

from ..._cuda.driver import DriverError
from ..._errors import OutOfRangeError
from ..._findings import kinds, outcomes
from ..._guard import hide_own_frames
from ..._kernel.launcher import Capturing
from ..._signals import comes_from_signal_handler
from ..._torch.frames import outward
from ..._torch.hooks import Hook, Threads
from ..._torch.private.dispatcher import (
    DispatchKey,
    Operator,
    existing_kernel,
    keys_after,
    keyset_identity,
    name_of_next_key,
)
from ..._torch.private.state import backward_id, gradients_are_off, without_dispatch_modes
from .. import reference
from ..call import NOT_CUDA, Arguments, Ranges
from ..checker import Checker
from ..eager import TORCH_ERRORS
from ..launch_cache import LaunchCache
from ..locator import Locator
from ..rules import Rule
from ..shared import is_sticky_error
from .deferred_launch import DeferredLaunch

if TYPE_CHECKING:
    from .sanitizing_guard import SanitizingGuard

#: The arguments to run the operator on, or the error to raise. None leaves the call to the eager hook, further down.
Decision = Arguments | OutOfRangeError | None


def _with_sanitized_targets(args: Arguments, ranges: Ranges) -> Arguments:
    return (args[0], reference.sanitized(ranges[0]), *args[2:])


def _is_checkpoint_frame(frame: FrameType) -> bool:
    """It compares the module's name, because importing that module takes a second on torch 2.4."""
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def _backward_would_use_copy() -> bool:
    """Return True if a backward pass can follow this call and will use our sanitized copy.

    That holds when grad is enabled, and inside a reentrant checkpoint, which reruns the call. It does not hold in any
    other autograd.Function, whose backward may have saved the original indices.
    """
    if is_grad_enabled():
        return True
    if gradients_are_off():
        return False
    for frame in outward(sys._getframe()):
        code = frame.f_code
        # A Function's forward is a static method, unlike a module's.
        if code.co_name == "forward" and code.co_varnames[:1] != ("self",):
            if not _is_checkpoint_frame(frame):
                return False
            # A checkpoint inside another is in no graph, so the outer one decides.
            if frame.f_locals["ctx"].next_functions:
                return True
    return False


def _is_recomputing() -> bool:
    """During backward, return whether a checkpoint is running its forward again."""
    return any(map(_is_checkpoint_frame, outward(sys._getframe())))


class SanitizingCheck:
    """One rule on one operator, on the CPU or on CUDA."""

    def __init__(self, op: Operator, rule: Rule, defers: bool, checker: Checker, guard: "SanitizingGuard") -> None:
        self.rule = rule
        #: Set when its settings have ended. It then serves only checkpoints that recompute an earlier call.
        self.is_retired = False
        self._defers = defers
        self._checker = checker
        self._guard = guard
        self._locator = Locator.of(checker.shared.sites, op, rule)
        make_launch = functools.partial(DeferredLaunch.for_call, rule, guard.pending)
        self._launches = LaunchCache(rule, self._locator, checker, make_launch)
        self._last_forward_was_plain = False

    def release(self) -> None:
        self._launches.clear()

    def before_call(self, args: Arguments, is_plain: bool) -> Decision:
        """Decide what a call runs on. `is_plain` says that no mode, subclass or transform is going to see it."""
        frame = sys._getframe(1).f_back  # This frame called the operator. torch's own threads have none.
        try:
            return self._before_plain_call(frame, args) if is_plain else self._before_observed_call(frame, args)
        except Exception as error:  # This is `contain_internal_errors`, without the two calls that `with` would cost.
            self._guard.report_bug(error)
            return None

    def _before_plain_call(self, frame: FrameType | None, args: Arguments) -> Decision:
        is_recomputation = backward_id() != -1
        if is_recomputation:
            if not _is_recomputing():
                return None
        elif self.is_retired or not (is_grad_enabled() or _backward_would_use_copy()):
            return None
        else:
            self._last_forward_was_plain = True
        if has_torch_function(args):
            return None
        try:
            launch = self._launches.get(frame, args) if self._defers else None
            if launch and frame and (is_recomputation or launch.expects_backward(frame, args)):
                sanitized_args = launch.launch_and_copy(frame, args, is_recomputation)
                if sanitized_args:
                    return sanitized_args
        except DriverError as error:
            self._checker.disable_kernel(error)
        return self._sanitize_again(args) if is_recomputation else self._check_now(frame, args)

    def _before_observed_call(self, frame: FrameType | None, args: Arguments) -> Decision:
        """Decide on a call that a dispatch mode, a subclass or a torch.func transform sees next.

        They must not see a copy. The exception is a checkpoint that recomputes a call which had one, under a mode that
        was entered only for backward.
        """
        if backward_id() == -1:
            self._last_forward_was_plain = False
        if not self._last_forward_was_plain:
            return None
        with without_dispatch_modes():
            return self._before_plain_call(frame, args)

    def _check_now(self, frame: FrameType | None, args: Arguments) -> Decision:
        """Check with a sync, and copy only if bad targets are tolerated."""
        ranges = self.rule.ranges(args, {})
        if not ranges:
            return None
        call = self._locator.locate(frame, ranges, args, args[0].get_device())
        call.site.calls += 1
        try:
            finding = self._checker.find(call)
        except Capturing:
            return None
        if finding is None:
            return args
        self._guard.pending.has_changed_arguments = True
        if self._guard.budget.try_to_tolerate(finding):
            return _with_sanitized_targets(args, ranges)
        reporter = self._guard.shared.reporter
        if call.device != NOT_CUDA:
            return reporter.error(finding, outcomes.NOT_RUN_ON_GPU)
        # On the CPU, this error takes the place of torch's own IndexError.
        finding = finding._replace(torch_says=f"Target {finding.value} is out of bounds.")
        return reporter.error(finding, None, index_error=True)

    def _sanitize_again(self, args: Arguments) -> Decision:
        """Give a checkpoint's recomputation the copy that its first run had. That run has been reported."""
        ranges = self.rule.ranges(args, {})
        if not ranges:
            return None
        may_have_had_copy = self._guard.pending.has_changed_arguments and ranges[0].kind is kinds.TARGET
        if may_have_had_copy and not reference.is_clean(ranges[0]):
            return _with_sanitized_targets(args, ranges)
        return args

    def after_torch_error(self, torch_error: Exception, sanitized_args: Arguments) -> None:
        """Drop the call's pending check, unless torch's error only says that the context is lost."""
        with self._guard.contain_internal_errors():
            if not is_sticky_error(torch_error) and not comes_from_signal_handler(torch_error):
                self._guard.pending.discard_finding(sanitized_args[1])


class SanitizingHook(Hook):
    calls_replaced_kernel = True

    def make_kernel(self, op: Operator, dispatch_key: Any, threads: Threads) -> Callable[..., Any]:
        # As in the eager hook, all that a call needs for being passed on is in the closure.
        autograd_kernel = existing_kernel(op, dispatch_key)
        below_autograd = keys_after(DispatchKey.AutogradOther).remove(DispatchKey.ADInplaceOrView)
        eager_hook_key = DispatchKey.BackendSelect
        identity = keyset_identity
        next_key_name = name_of_next_key
        is_finalizing = sys.is_finalizing
        hide_frames = hide_own_frames
        routes: dict[object, tuple[Any, bool]] = {}

        def learn_route(keys: Any) -> tuple[Any, bool]:
            """Return the keys that skip the eager hook, and whether the device's own kernel comes next."""
            checked_keys = keys.remove(eager_hook_key)
            is_plain = next_key_name(checked_keys & below_autograd) in ("CPU", "CUDA")
            route = routes[identity(keys)] = (checked_keys, is_plain)
            return route

        def sanitizing_operator(keys: Any, *args: Any) -> Any:
            checked_keys, is_plain = routes.get(identity(keys)) or learn_route(keys)
            thread = threads.state
            was_inside_hook = thread.inside_hook
            original_was_saved = thread.original_may_be_saved
            decision = None
            try:
                if was_inside_hook:
                    return autograd_kernel(checked_keys, *args)

                # torch.func comes here once for each of its levels, and the last of those calls looks plain.
                is_plain = is_plain and not original_was_saved
                checks = self.checks
                if checks and not is_finalizing():
                    thread.inside_hook = True
                    decision = checks[0].before_call(args, is_plain)
                if decision is None:
                    thread.inside_hook = False
                    thread.original_may_be_saved = not is_plain
                    return autograd_kernel(keys, *args)
                if isinstance(decision, OutOfRangeError):
                    raise decision

                try:
                    return autograd_kernel(checked_keys, *decision)
                except TORCH_ERRORS as torch_error:
                    checks[0].after_torch_error(torch_error, decision)
                    raise
            except BaseException as error:
                hide_frames(error)
                raise
            finally:
                thread.inside_hook = was_inside_hook
                thread.original_may_be_saved = original_was_saved
                decision = None  # An error and its traceback would form a cycle that keeps tensors alive.

        return sanitizing_operator
