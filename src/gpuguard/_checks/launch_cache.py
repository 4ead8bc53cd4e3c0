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
from .._torch.private.cuda import raw_stream_getter
from .._torch.torch_frames import INTERNAL_FILES, find_callers
from .call_sites import CallSite
from .checker import Call, Checker
from .locator import StackLocator
from .range_check import Arguments, Shapes
from .rules import Rule

_MAX_LAUNCHES = 256  # This is for each operator.


class CachedLaunch:
    def __init__(
        self, rule: Rule, launcher: Launcher, site: CallSite, operands: Sequence[Operand], syncs: bool
    ) -> None:
        self.launcher = launcher
        self.site = site
        self.operands = operands
        self.syncs = syncs
        #: For each array, its index among the operator's arguments, and the kernel's word that takes its address.
        self.address_words = [(arg_index, layout.address_word(n)) for n, arg_index in enumerate(rule.array_args)]
        #: States that are packed for this launch and are not in use. Threads need one each.
        self.states: list[LaunchState] = []
        #: Where a state goes after its use.
        self.used_states = self.states
        self.current_stream = functools.partial(raw_stream_getter(), launcher.device)
        #: The rule's function of this name, or None if it named no operator at this line's first call.
        self.followed_by = rule.followed_by

    def release(self) -> None:
        """Give the states to other launches, those in use too. `__del__` would lose a Ctrl-C that arrived in it."""
        self.used_states = self.launcher.free_states
        with contextlib.suppress(IndexError):
            while True:  # Another thread may be taking one.
                self.used_states.append(self.states.pop())

    def launch_and_check(self, args: Arguments) -> bool:
        """Launch the check for these arguments, and return True if the operator may run."""
        launcher = self.launcher
        site = self.site
        try:
            state = self.states.pop()
        except IndexError:
            state = launcher.pack(self.operands, None if self.syncs else launcher.ring, site.number)
        for arg_index, word in self.address_words:
            state.argument_words[word] = args[arg_index].data_ptr()
        try:
            has_passed = launcher.run(state, self.current_stream(), self.syncs)
        except (Capturing, ForeignContext, DriverError):
            has_passed = False
        site.calls += has_passed  # Otherwise the ordinary path counts the call.
        site.latest_launch = state.launch
        self.used_states.append(state)
        return has_passed


Launch = TypeVar("Launch", bound=CachedLaunch)


class LaunchCache(Generic[Launch]):
    """The launches of one rule on one operator. `make_launch` may return None for a call that cannot have one."""

    def __init__(
        self,
        rule: Rule,
        locator: StackLocator,
        checker: Checker,
        make_launch: Callable[[Launcher, Call, Shapes | None], Launch | None],
    ) -> None:
        self._rule = rule
        self._locator = locator
        self._checker = checker
        self._make_launch = make_launch
        self._launches: dict[object, Launch] = {}
        self._first_array = next(iter(rule.array_args), None)
        self._other_arrays = rule.array_args[1:]

    def get(self, frame: FrameType | None, args: Arguments) -> Launch | None:
        """Return the launch for the call that this frame makes, or None if it must take the ordinary path."""
        rule = self._rule
        if frame is None or self._first_array is None:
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

        array = args[self._first_array]
        key: tuple[object, ...] = (
            id(code), caller.f_lasti, function_name,
            args[0].shape, args[rule.scalar_args],
            array.dtype, array.shape, array.is_contiguous() or array.stride(), array.get_device(),
        )  # fmt: skip
        for arg_index in self._other_arrays:
            array = args[arg_index]
            key += (array.dtype, array.shape, array.is_contiguous() or array.stride(), array.get_device())

        launch = self._launches.get(key)
        if launch and self._checker.launchers:  # There are none once the kernel has been disabled.
            return launch
        return self._add(key, frame, caller, args)

    def _add(self, key: object, frame: FrameType, caller: FrameType, args: Arguments) -> Launch | None:
        ranges = self._rule.ranges(args, {})
        device = args[0].get_device()
        launcher = self._checker.launcher(device) if len(ranges) == len(self._rule.array_args) else None
        if launcher is None:
            return None
        site = self._locator.find_site(self._checker.shared.sites, frame, ranges)
        shapes = self._locator.shapes(ranges)
        launch = self._make_launch(launcher, Call(self._locator, site, ranges, args, device), shapes)
        if launch is None:
            return None
        if launch.followed_by and not launch.followed_by(args, frame):
            launch.followed_by = None

        # Don't cache 3-D segmentation targets. torch reshapes [N, D, H, W] to [N, 1, D*H*W] before we see it, so two
        # shapes can share a key, and we would report the wrong position.
        is_volume = any(len(shape or ()) > 3 for shape in shapes or ())
        # The key holds the id of the caller's code, which stays unique only if the site keeps that code alive.
        if not is_volume and site.code is caller.f_code and find_callers(frame)[0] is caller:
            if len(self._launches) >= _MAX_LAUNCHES:
                self.clear()
            self._launches[key] = launch
        else:
            launch.release()
        return launch

    def clear(self) -> None:
        launches, self._launches = self._launches, {}
        for launch in list(launches.values()):
            launch.release()
