"""The hook that runs before each checked operator in eager mode, at the dispatcher's BackendSelect key.

That key lies below autograd, autocast, vmap, modes and subclasses, so none of them sees the check. Wrapping torch's
functions instead would miss early imports and break TorchScript and pickling. Overriding the CUDA key would hold the
GIL through torch's own kernel. The same hook also serves `training_watch`, at the AutogradCUDA key, and the class
targets under torch.vmap, at its key.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.overrides import has_torch_function

from .._errors import OutOfRangeError
from .._guard import hide_own_frames
from .._signals import comes_from_signal_handler
from .._torch.hooks import Hook, Threads
from .._torch.private.dispatcher import (
    DispatchKey,
    Operator,
    keys_after,
    keyset_identity,
    name_of_next_key,
    redispatcher,
)
from .._torch.private.state import (
    DisableTorchFunction,
    backward_id,
    unwrap_mapped,
    without_dispatch_modes,
    without_functorch,
)
from .call import NOT_CUDA, Arguments, CallSite, Ranges
from .locator import Locator
from .policy import Policy
from .rules import Rule
from .shared import RangeGuard, is_sticky_error

if TYPE_CHECKING:
    from .checker import Checker
    from .launch_cache import CachedLaunch, LaunchCache

#: The errors with which torch refuses a call's arguments.
TORCH_ERRORS = (IndexError, RuntimeError, ValueError)

_CPU, _CUDA, _SPARSE_CUDA, _MAPPED_CUDA, _OTHER_ACCELERATOR, _UNCHECKED = range(6)
# The backends, by the dispatch key that comes next. Any other is unchecked: meta, lazy and XLA tensors have no values
# to read yet, nested tensors come back as dense calls, and a mode or a subclass must not see our own calls.
_BACKENDS = {
    "CPU": _CPU,
    "SparseCPU": _CPU,
    "CUDA": _CUDA,
    "SparseCUDA": _SPARSE_CUDA,
    **dict.fromkeys(("MPS", "XPU", "MTIA", "PrivateUse1"), _OTHER_ACCELERATOR),
}

#: The error to raise, or else the call's site, or None if the rule does not apply.
Verdict = OutOfRangeError | CallSite | None


class OperatorCheck:
    """One rule on one operator, under one policy."""

    def __init__(
        self, op: Operator, rule: Rule, policy: Policy, checker: Callable[[], "Checker"], guard: RangeGuard
    ) -> None:
        self.rule = rule
        self.policy = policy
        self.checker = checker
        self.locator = Locator.of(guard.shared.sites, op, rule)
        self.guard = guard
        #: It is made at the first call on a GPU.
        self._launches: LaunchCache[CachedLaunch] | None = None

    def release(self) -> None:
        if self._launches:
            self._launches.clear()

    def before_call(self, backend: int, args: Arguments, kwargs: Mapping[str, Any]) -> Verdict:
        frame = sys._getframe(1).f_back  # This frame called the operator. torch's own threads have none.
        try:
            # torch's CPU kernels raise on bad values by themselves, so check only for those that they let through.
            if backend is _CPU and not self.rule.unchecked_on_cpu:
                site = self.locator.find_site(frame)
                site.calls += 1
                return site
            if backend is _CUDA and not has_torch_function(args):
                launch = (self._launches or self._make_launch_cache()).get(frame, args)
                if launch and launch.launch_and_check(args):
                    return launch.site
            # A call from TorchScript or C++ may have come past a subclass or a mode that must not see our own calls.
            with DisableTorchFunction():
                if backend is not _MAPPED_CUDA:
                    ranges = self.rule.ranges(args, kwargs, only_unchecked_on_cpu=backend is _CPU)
                    return self._check(backend, frame, args, ranges)
                with without_dispatch_modes(), without_functorch():
                    ranges = [replace(each, array=unwrap_mapped(each.array)) for each in self.rule.ranges(args, kwargs)]
                    return self._check(backend, frame, args, [each for each in ranges if each.array is not None])
        except Exception as error:  # This is `contain_internal_errors`, without the two calls that `with` would cost.
            self.guard.report_bug(error)
            return None

    def _make_launch_cache(self) -> "LaunchCache[CachedLaunch]":
        from .launch_cache import CachedLaunch, LaunchCache

        make_launch = functools.partial(CachedLaunch.for_policy, self.rule, self.policy)
        self._launches = LaunchCache(self.rule, self.locator, self.checker(), make_launch)
        return self._launches

    def _check(self, backend: int, frame: FrameType | None, args: Arguments, ranges: Ranges) -> Verdict:
        if not ranges and backend is not _CPU:  # There, the site is needed in case torch raises.
            return None
        device = NOT_CUDA if backend in (_CPU, _OTHER_ACCELERATOR) else args[0].get_device()
        call = self.locator.locate(frame, ranges, args, device)
        call.site.calls += 1
        return self.checker().check(call, self.policy) or call.site

    def after_torch_error(
        self, backend: int, site: CallSite, torch_error: Exception, args: Arguments, kwargs: Mapping[str, Any]
    ) -> OutOfRangeError | None:
        """Return the error to raise in place of torch's own, which on the CPU seldom names the value."""
        shared = self.guard.shared
        with self.guard.contain_internal_errors():
            if comes_from_signal_handler(torch_error) or is_sticky_error(torch_error):
                return None
            if backend is not _CPU:
                shared.async_findings.discard_finding(site)
                return None
            if type(torch_error) not in (IndexError, RuntimeError):  # Ours could not be caught in its place.
                return None
            with DisableTorchFunction():
                call = self.locator.locate(sys._getframe(), self.rule.ranges(args, kwargs), args, NOT_CUDA)
                finding = self.checker().find(call)
            if finding:
                finding = finding._replace(torch_says=str(torch_error))
                # Ours is an IndexError only if torch's was, because an IndexError silently ends `for x in dataset`.
                return shared.reporter.error(finding, None, index_error=isinstance(torch_error, IndexError))
        return None


class EagerHook(Hook):
    def set_checks(self, checks: Sequence[OperatorCheck]) -> None:
        # The first rule that applies to a call decides, so those that were asked for come before the watched ones.
        self.checks = sorted(checks, key=lambda check: check.policy.is_watched)
        asked_for = [check for check in checks if not check.policy.is_watched]
        self._checks_by_backend.update(dict.fromkeys((_CPU, _OTHER_ACCELERATOR), asked_for))
        self._checks_by_backend.update(dict.fromkeys((_CUDA, _SPARSE_CUDA, _MAPPED_CUDA), self.checks))

    def make_kernel(self, op: Operator, dispatch_key: Any, threads: Threads) -> Callable[..., Any]:
        self._checks_by_backend: dict[int, Sequence[OperatorCheck]] = {}

        # A __del__ may call an operator while Python shuts down and has emptied this module. So all that a call needs
        # for being passed on is in the closure, which is also quicker to read.
        checks_by_backend = self._checks_by_backend
        redispatch = redispatcher(op)
        # At AutogradCUDA the hook takes autograd's place, but torch has the same kernel at AutogradOther. Going on from
        # there releases the GIL, which calling the replaced kernel would not.
        resume_at = DispatchKey.AutogradOther if dispatch_key == DispatchKey.AutogradCUDA else None
        lower_keys = keys_after(dispatch_key if resume_at is None else resume_at)
        backend_keys = lower_keys.remove(DispatchKey.ADInplaceOrView).remove(DispatchKey.BackendSelect)
        backends = _BACKENDS
        if dispatch_key == DispatchKey.FuncTorchVmapMode:
            backend_keys = keys_after(DispatchKey.BackendSelect)
            backends = {"CUDA": _MAPPED_CUDA}
        identity = keyset_identity
        next_key_name = name_of_next_key
        unchecked = _UNCHECKED
        current_backward = backward_id
        is_finalizing = sys.is_finalizing
        hide_frames = hide_own_frames
        routes: dict[object, tuple[Any, int]] = {}

        def learn_route(keys: Any) -> tuple[Any, int]:
            keys_below = keys & lower_keys if resume_at is None else (keys & lower_keys).add(resume_at)
            route = routes[identity(keys)] = (keys_below, backends.get(next_key_name(keys & backend_keys), unchecked))
            return route

        def guarded_operator(keys: Any, *args: Any, **kwargs: Any) -> Any:
            keys_below, backend = routes.get(identity(keys)) or learn_route(keys)
            thread = threads.state
            if thread.inside_hook:  # A nested call is covered by the outer one's check.
                return redispatch(keys_below, *args, **kwargs)
            checks = checks_by_backend.get(backend)
            verdict = None
            try:
                # Backward only repeats what forward has checked.
                if not checks or current_backward() != -1 or is_finalizing():
                    return redispatch(keys_below, *args, **kwargs)

                thread.inside_hook = True
                for check in checks:
                    verdict = check.before_call(backend, args, kwargs)
                    if type(verdict) is CallSite:
                        break
                    if isinstance(verdict, OutOfRangeError):
                        raise verdict

                try:
                    return redispatch(keys_below, *args, **kwargs)
                except TORCH_ERRORS as torch_error:
                    if type(site := verdict) is CallSite:
                        for check in checks:
                            verdict = check.after_torch_error(backend, site, torch_error, args, kwargs)
                            if verdict:
                                raise verdict from torch_error.with_traceback(None)
                    raise
            except BaseException as error:
                hide_frames(error)
                raise
            finally:
                thread.inside_hook = False
                verdict = None  # An error and its traceback would form a cycle that keeps tensors alive.

        return guarded_operator
