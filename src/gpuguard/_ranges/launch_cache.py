"""A shortcut for a call that differs from an earlier one only in where its tensors lie.

Between torch's operators Python runs from cold caches, so reading a rule and packing a launch cost more than
the launch. A plan keeps both. It only ever says that all is well: any other call takes the long way.
"""

import functools
from collections.abc import Sequence
from types import FrameType
from typing import Any

from .. import _torch_compat
from .._cuda.driver import DriverError
from .._kernel import layout
from .._kernel.launcher import Capturing, Launcher, Slot
from .._kernel.layout import Region
from . import locator as callsite
from .async_findings import CallSite
from .checker import Checker
from .locator import INTERNAL_FILES, Caller
from .range_check import Bounds, Shapes
from .ruled_operators import Operator
from .rules import Rule

_MOST_PLANS = 256  # for each operator


class Plan:
    def __init__(self, rule: Rule, launcher: Launcher, site: CallSite, regions: Sequence[Region], waits: bool) -> None:
        self.launcher, self.site, self.regions, self.waits = launcher, site, regions, waits
        #: Each array's place among the operator's arguments, and that of its address among the kernel's.
        self.places = [(place, layout.address_word(index)) for index, place in enumerate(rule.arrays)]
        #: Those that are packed for this plan, and not in use.
        self.slots: list[Slot] = []
        self.stream = functools.partial(_torch_compat.raw_stream, launcher.device)
        #: The rule's, if an operator did follow the first call.
        self.followed_by = rule.followed_by

    def __del__(self) -> None:
        self.launcher.idle += self.slots

    def passes(self, args: Sequence[Any]) -> bool:
        """Whether the operator may run."""
        try:
            slot = self.slots.pop()
        except IndexError:
            slot = self.launcher.pack(self.regions, None if self.waits else self.launcher.ring, self.site.number)
        for place, word in self.places:
            slot.argument_words[word] = args[place].data_ptr()
        try:
            passed = self.launcher.run(slot, self.stream(), self.waits)
        except (Capturing, DriverError):
            passed = False
        self.site.calls += passed
        self.site.latest_launch = slot.launch
        self.slots.append(slot)
        return passed


class Planner(Caller):
    """One rule on one operator, with the plans of its calls."""

    def __init__(self, op: Operator, rule: Rule, checker: Checker) -> None:
        super().__init__(op.name, rule.group, rule.asserts, rule.reshaped, op.overload)
        self.rule, self.checker, self.plans = rule, checker, dict[object, Any]()
        self._numbers = rule.numbers
        self._array, self._other_arrays = next(iter(rule.arrays), None), rule.arrays[1:]

    def plan_for(self, frame: FrameType | None, args: Sequence[Any]) -> Any:
        if frame is None or self._array is None:
            return None
        user, code, array = frame, frame.f_code, args[self._array]
        function = code.co_name
        while code.co_filename in INTERNAL_FILES and (outer := user.f_back):
            user, code = outer, outer.f_code
        key: tuple[object, ...] = (
            id(code), user.f_lasti, function, args[0].shape, args[self._numbers],
            array.dtype, array.shape, array.is_contiguous() or array.stride(), array.get_device(),
        )  # fmt: skip
        for place in self._other_arrays:
            array = args[place]
            key += array.dtype, array.shape, array.is_contiguous() or array.stride(), array.get_device()
        if self.checker.launchers and (plan := self.plans.get(key)):  # the kernel may have been given up
            return plan
        return self._first_call(key, frame, user, args)

    def _first_call(self, key: object, frame: FrameType, user: FrameType, args: Sequence[Any]) -> Plan | None:
        bounds, device = self.rule.read(args, {}), args[0].get_device()
        if len(bounds) != len(self.rule.arrays) or not (launcher := self.checker.launcher(device)):
            return None
        site, shapes = self.locate(self.checker.inbox, frame, bounds, calls=0), self.shapes(bounds)
        if not (plan := self.new_plan(launcher, site, bounds, shapes, args)):
            return None
        if plan.followed_by and not plan.followed_by(args, frame):
            plan.followed_by = None
        # A volume arrives flattened, so the next may have had another shape.
        is_volume = any(len(shape or ()) > 3 for shape in shapes or ())
        # The site keeps its code alive, so that no other gets its id.
        if not is_volume and site.keep_alive is user.f_code and callsite.frames(frame)[0] is user:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            self.plans[key] = plan
        return plan

    def new_plan(
        self, launcher: Launcher, site: CallSite, bounds: Bounds, shapes: Shapes | None, args: Sequence[Any]
    ) -> Plan | None:
        raise NotImplementedError
