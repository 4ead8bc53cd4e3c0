"""The kernel that runs before each guarded operator, at the dispatcher's BackendSelect key.

That key lies below autograd, autocast, vmap, modes and subclasses, so none of them sees the check.
Wrapping functions would miss early imports and break TorchScript and pickling, and overriding the
CUDA key would hold the GIL through torch's own kernel.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from torch.overrides import has_torch_function

from .._cuda import driver
from .._dispatch.hooks import Hook, Taken, Threads, ThreadState
from .._errors import OutOfRangeError
from .._explain import explain
from .._guard import Guard
from .._kernel.launcher import Launcher
from .._torch_compat import (
    DisableTorchFunction,
    DispatchKey,
    backward_id,
    has_kernel,
    keys_after,
    keyset_identity,
    redispatcher,
)
from .async_findings import CallSite
from .checker import regions_of
from .launch_cache import Plan, Planner
from .policy import Mode, Watched
from .range_check import Bounds, Shapes
from .ruled_operators import Operator
from .rules import Rule

_NO_VALUES, _CPU, _CUDA, _SPARSE_CUDA, _OTHER = _ALL_ROUTES = range(5)
# By the kernel that would run next. Meta, lazy and XLA tensors have no values to read yet, and
# nested ones come back as dense calls.
_ROUTES = {
    **dict.fromkeys(("CPU", "SparseCPU"), _CPU),
    "CUDA": _CUDA,
    "SparseCUDA": _SPARSE_CUDA,
    **dict.fromkeys(("MPS", "XPU", "MTIA", "PrivateUse1"), _OTHER),
}


def is_inherited(error: Exception) -> bool:
    """Whether the program had lost its context before the check. If so, torch's operator is about to say that."""
    if isinstance(error, driver.DriverError):
        return error.is_inherited
    return bool((found := explain(error)) and found.fatal)


class Check(Planner):
    """One rule on one operator, for one guard."""

    def __init__(self, op: Operator, rule: Rule, mode: Mode, guard: Guard) -> None:
        super().__init__(op, rule, mode.checker)
        self.mode, self.guard = mode, guard

    def new_plan(
        self, launcher: Launcher, site: CallSite, bounds: Bounds, shapes: Shapes | None, args: Sequence[Any]
    ) -> Plan | None:
        regions = self.mode.is_settled(site) and regions_of(bounds, launcher.device, shapes)
        if not regions or len(regions) != len(bounds):
            return None
        if not (waits := self.mode.waits(self)):
            self.mode.inbox.watch(launcher)
        return Plan(self.rule, launcher, site, regions, waits)

    def harmless(self, fault: Exception) -> None:
        if not is_inherited(fault):
            self.guard.fault(fault)

    def on_cpu(self, site: CallSite, refusal: Exception | None, args: Any, kwargs: Any) -> OutOfRangeError | None:
        """After torch has refused a call. Or with no refusal, before it, for what it would let through."""
        with DisableTorchFunction():
            bounds = self.rule.read(args, kwargs, before_cpu=refusal is None)
            if refusal is None:
                return self.mode.check(self, site, bounds, args, -1)
            finding = self.mode.checker.diagnose(self, site, bounds, args)
        # An IndexError only where torch raised one: it silently ends `for sample in dataset`.
        return finding and self.mode.error(finding, None, index_error=isinstance(refusal, IndexError))


def _before(
    check: Check, route: int, thread: ThreadState, frame: FrameType | None, args: Any, kwargs: Mapping[str, Any]
) -> tuple[CallSite | None, OutOfRangeError | None]:
    """The call's site if the check applies to it, and the error to raise."""
    if route is _CPU:  # torch's own check runs first there
        site = check.locate(check.mode.inbox, frame)
        return site, check.on_cpu(site, None, args, kwargs) if check.rule.before_cpu else None
    if has_torch_function(args):  # reached from TorchScript or C++, past a subclass or a mode that must not see us
        with DisableTorchFunction():
            return _before(check, route, thread, frame, args, kwargs)
    if thread.covered:
        covered, thread.covered = thread.covered, None
        if covered == (check.name, id(frame)):
            return None, None
    rule = check.rule
    if not (bounds := rule.read(args, kwargs)):
        return None, None
    site = check.locate(check.mode.inbox, frame, bounds)
    error = check.mode.check(check, site, bounds, args, -1 if route is _OTHER else args[0].get_device())
    if rule.followed_by and error is None:
        thread.covered = rule.followed_by(args, frame)
    return site, error


def _after_refusal(
    checks: Sequence[Check], route: int, site: CallSite, refusal: Exception, args: Any, kwargs: Any
) -> OutOfRangeError | None:
    if route is _CPU:
        return next(filter(None, (check.on_cpu(site, refusal, args, kwargs) for check in checks)), None)
    if not is_inherited(refusal):
        checks[0].mode.inbox.withdraw(site)
    return None


class EagerHook(Hook):
    def assign(self, checks: Sequence[Check]) -> None:
        # A check that was asked for comes first. Watching is for the GPU alone.
        asked = [check for check in checks if not isinstance(check.mode, Watched)]
        self.checks = [*asked, *(check for check in checks if check not in asked)]
        self._by_route[:] = (), asked, self.checks, self.checks, asked

    def kernel(self, op: Operator, key: Any, threads: Threads) -> Callable[..., Any]:
        if has_kernel(op.qualified, key):
            raise Taken
        self._by_route: list[Sequence[Check]] = [() for _ in _ALL_ROUTES]
        # All that an unchecked call needs is in the closure: a __del__ may get here when modules are already empty.
        by_route, known, routes = self._by_route, _ROUTES, dict[object, tuple[Any, int]]()
        redispatch, identity, lower = (
            redispatcher(op.overload),
            keyset_identity(),
            keys_after(DispatchKey.BackendSelect),
        )
        current_backward, outer_frame, is_finalizing = backward_id, sys._getframe, sys.is_finalizing

        def guarded_operator(keys: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                below, route = routes[identity(keys)]
            except KeyError:
                below = keys & lower
                _, route = routes[identity(keys)] = below, known.get(below.highestPriorityTypeId().name, 0)
            thread, site, error = threads.state, None, None
            was_inside = thread.inside
            try:
                # Backward only repeats what forward has checked.
                if was_inside or not (checks := by_route[route]) or current_backward() != -1:
                    return redispatch(below, *args, **kwargs)
                thread.inside = True
                try:
                    frame = outer_frame(1)
                except ValueError:  # one of torch's own threads
                    frame = None
                try:
                    for check in checks:
                        plain = route is _CUDA and not thread.covered and not has_torch_function(args)
                        if plain and (plan := check.plan_for(frame, args)) and plan.passes(args):
                            site, thread.covered = plan.site, plan.followed_by and plan.followed_by(args, frame)
                        elif not is_finalizing():
                            site, error = _before(check, route, thread, frame, args, kwargs)
                        if site:
                            break
                except Exception as fault:
                    if not is_finalizing():
                        check.harmless(fault)
                if error is not None:
                    raise error
                try:
                    return redispatch(below, *args, **kwargs)
                except (IndexError, RuntimeError, ValueError) as refusal:
                    thread.covered = None
                    try:
                        error = _after_refusal(checks, route, site, refusal, args, kwargs) if site else None
                    except Exception as fault:
                        check.harmless(fault)
                    if error is not None:
                        refusal.__traceback__ = None
                        raise error from refusal
                    raise
            except BaseException as passing:  # the traceback should end where it would without gpuguard
                passing.__traceback__ = passing.__traceback__ and passing.__traceback__.tb_next
                raise
            finally:
                thread.inside, error = was_inside, None  # error and traceback would keep each other's tensors

        return guarded_operator
