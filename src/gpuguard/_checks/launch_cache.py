"""A shortcut for a call that differs from an earlier one only in the addresses of its tensors.

Between torch's operators, Python runs from cold CPU caches, so applying a rule and packing the kernel's arguments cost
more than the launch itself. A cached launch keeps both. It can only say that all is well: after anything else, the call
is checked again by the ordinary path.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Generic, TypeVar

import torch

from .._cuda.driver import DriverError
from .._kernel import layout
from .._kernel.launcher import Capturing, ForeignContext, Launcher, LaunchState
from .._kernel.layout import Operand
from .._torch.private.state import gradients_are_off, raw_stream_getter
from .._torch.torch_frames import INTERNAL_FILES, find_callers
from .call import Arguments, Call
from .checker import Checker, operands_of
from .locator import Locator
from .policy import Policy
from .rules import Rule

_MAX_LAUNCHES = 256  # This is for each operator.


class CachedLaunch:
    def __init__(self, rule: Rule, launcher: Launcher, call: Call, operands: Sequence[Operand], syncs: bool) -> None:
        self.launcher = launcher
        self.site = call.site
        self.operands = operands
        self.syncs = syncs
        self._list_arg = rule.list_arg
        #: For each array, its position among the arguments or in their list, and the kernel's word for its address.
        self.address_words = [(place, layout.address_word(n)) for n, place in enumerate(rule.array_places(call.args))]
        #: States that are packed for this launch and are not in use. Threads need one each.
        self.states: list[LaunchState] = []
        #: Where a state goes after its use.
        self.used_states = self.states
        self.current_stream = functools.partial(raw_stream_getter(), launcher.device)

    @staticmethod
    def for_policy(rule: Rule, policy: Policy, launcher: Launcher, call: Call) -> "CachedLaunch | None":
        """Return the launch that syncs or records calls like this one, or None if they need the ordinary path."""
        syncs = policy.syncs(call.site.calls + 1, rule.asserts)
        if policy.is_watched and (syncs or not rule.asserts):
            return None  # The line is going to stop syncing, or has nothing to record.
        operands = operands_of(call.ranges, launcher.device)
        if not operands or len(operands) != len(call.ranges):
            return None
        return CachedLaunch(rule, launcher, call, operands, syncs)

    def release(self) -> None:
        """Give the states to other launches, those in use too. `__del__` would lose a Ctrl-C that arrived in it."""
        self.used_states = self.launcher.free_states
        with contextlib.suppress(IndexError):
            while True:  # Another thread may be taking one.
                self.used_states.append(self.states.pop())

    def launch_and_check(self, args: Arguments) -> bool:
        """Launch the check for these arguments, and return True if the operator may run."""
        site = self.site
        try:
            state = self.states.pop()
        except IndexError:
            state = self.launcher.pack(self.operands, None if self.syncs else self.launcher.ring, site.number)
        arrays = args if self._list_arg is None else args[self._list_arg]
        for place, word in self.address_words:
            state.argument_words[word] = arrays[place].data_ptr()
        stream = self.current_stream()
        try:
            has_passed = self.launcher.run(state, stream, self.syncs)
        except (Capturing, ForeignContext, DriverError):
            has_passed = False
        site.calls += has_passed  # Otherwise the ordinary path counts the call.
        if not self.syncs:
            site.note_launch(state.launch, stream, gradients_are_off())
        self.used_states.append(state)
        return has_passed


Launch = TypeVar("Launch", bound=CachedLaunch)


class LaunchCache(Generic[Launch]):
    """The launches of one rule on one operator. `make_launch` may return None for a call that cannot have one."""

    def __init__(
        self, rule: Rule, locator: Locator, checker: Checker, make_launch: Callable[[Launcher, Call], Launch | None]
    ) -> None:
        self._rule = rule
        self._locator = locator
        self._checker = checker
        self._make_launch = make_launch
        self._launches: dict[object, Launch] = {}
        self._latest: tuple[object, Launch | None] = (None, None)
        self._only_array = rule.array_args[0] if len(rule.array_args) == 1 else None

    def get(self, frame: FrameType | None, args: Arguments) -> Launch | None:
        """Return the launch for the call that this frame makes, or None if it must take the ordinary path."""
        rule = self._rule
        if frame is None or (not rule.array_args and rule.list_arg is None):
            return None
        if rule.depends_on_determinism and torch.are_deterministic_algorithms_enabled():
            return None

        # This is a quicker `find_callers`. `_add` caches a launch only where the two agree.
        caller = frame
        code = frame.f_code
        function_name = code.co_name
        while code.co_filename in INTERNAL_FILES and (outer := caller.f_back):
            caller = outer
            code = outer.f_code

        if self._only_array is None:
            key = (id(code), caller.f_lasti, function_name, args[0].shape, args[rule.scalar_args], *self._layouts(args))
        else:  # This is the usual case, in which building one flat tuple saves a tenth of the check's time.
            array = args[self._only_array]
            key = (
                id(code), caller.f_lasti, function_name, args[0].shape, args[rule.scalar_args],
                array.dtype, array.shape, array.is_contiguous() or array.stride(), array.get_device(),
            )  # fmt: skip

        latest_key, launch = self._latest
        if key != latest_key:  # Comparing is quicker than hashing the shapes.
            launch = self._launches.get(key)
            self._latest = (launch and key, launch)
        if launch and self._checker.launchers:  # There are none once the kernel has been disabled.
            return launch
        return self._add(key, frame, caller, args)

    def _layouts(self, args: Arguments) -> list[object]:
        """In a list of indices, None stands for a slice, as in `x[:, index]`."""
        rule = self._rule
        layouts: list[object] = []
        for array in map(args.__getitem__, rule.array_args) if rule.list_arg is None else args[rule.list_arg]:
            layouts += [None] if array is None else (array.dtype, array.shape, array.stride(), array.get_device())
        return layouts

    def _add(self, key: object, frame: FrameType, caller: FrameType, args: Arguments) -> Launch | None:
        array_count = len(self._rule.array_places(args))
        ranges = self._rule.ranges(args, {}) if array_count else ()
        device = args[0].get_device()
        launcher = self._checker.launcher(device) if ranges and len(ranges) == array_count else None
        if launcher is None:
            return None
        call = self._locator.locate(frame, ranges, args, device)
        launch = self._make_launch(launcher, call)
        if launch is None:
            return None
        if not launch.syncs:
            self._checker.shared.async_findings.start_polling(launcher)

        # Don't cache 3-D segmentation targets. torch reshapes [N, D, H, W] to [N, 1, D*H*W] before we see it, so two
        # shapes can share a key, and we would report the wrong position.
        is_volume = any(len(check.shape or ()) > 3 for check in ranges)
        # The key holds the id of the caller's code, which stays unique only if a registered site keeps that code alive.
        if not is_volume and call.site.number and find_callers(frame)[0] is caller:
            if len(self._launches) >= _MAX_LAUNCHES:
                self.clear()
            self._launches[key] = launch
        else:
            launch.release()
        return launch

    def clear(self) -> None:
        launches, self._launches = self._launches, {}
        self._latest = (None, None)
        for launch in list(launches.values()):
            launch.release()
