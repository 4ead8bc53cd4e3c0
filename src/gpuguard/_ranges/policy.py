"""The modes: what waits, what is recorded, what is mended, and what becomes of a finding."""

from collections.abc import Sequence
from typing import Any

import torch

from .._deferred import training
from .._errors import OutOfRangeError
from .._guard import warn, warn_once
from .._kernel.launcher import Capturing
from .._report import format as message
from .._report import kinds as roles
from .._report.out_of_range import Finding
from .._settings import Settings
from . import locator as callsite
from . import reference
from .async_findings import CallSite
from .checker import Checker, Origin
from .range_check import Bounds

#: How many of a watched site's calls wait. A mistake in the code or the set-up shows within these.
WAITS = 100

Arguments = Sequence[Any]
#: The error to raise in place of running the operator, if there is one and it is known by now.
Verdict = OutOfRangeError | None


def _with_target(args: Arguments, target: torch.Tensor) -> Arguments:
    return args[0], target, *args[2:]


class Mode:
    """Strict mode, from which the others differ."""

    lets_watch_wait, defers = True, False

    def __init__(self, settings: Settings, checker: Checker) -> None:
        self.checker, self.inbox, self.tolerate = checker, checker.inbox, settings.tolerate

    # Below autograd, where every guarded operator passes.

    def waits(self, origin: Origin) -> bool:
        return True

    def is_settled(self, site: CallSite) -> bool:
        """Whether the site's later calls will be treated as this one is."""
        return True

    def check(self, origin: Origin, site: CallSite, bounds: Bounds, args: Arguments, device: int) -> Verdict:
        if not self.waits(origin) and self.checker.record(origin, site, bounds, device):
            return None
        return self.check_now(origin, site, bounds, args, device)

    def check_now(self, origin: Origin, site: CallSite, bounds: Bounds, args: Arguments, device: int) -> Verdict:
        try:
            finding = self.checker.wait(origin, site, bounds, args, device)
        except Capturing:
            if not self.checker.record(origin, site, bounds, device):
                self.skipped()
            return None
        return finding and self.error(finding, message.CUDA_SURVIVED if device >= 0 else message.NOT_RUN)

    def check_compiled(self, origin: Origin, site: CallSite, bounds: Bounds, device: int) -> Verdict:
        return self.check(origin, site, bounds, (), device)

    def skipped(self) -> None:
        warn_once(
            "gpuguard skipped a check while a CUDA graph was captured, so that graph's replays are "
            "unchecked. Only the fused kernel can be captured, and only after its first use on the "
            "device: run one step before you capture."
        )

    def error(
        self, finding: Finding, outcome: str | None, *, why: str | None = None, index_error: bool = False
    ) -> OutOfRangeError:
        if self.tolerate:
            why = why or self._why_not(finding, finding.good is not None)
            why = why or (message.NO_BACKWARD if training.gradients_are_off() else message.NO_HOOK)
            outcome = "\n".join(filter(None, [outcome, message.NOT_TOLERATED.format(why)]))
        return self.inbox.error(finding, outcome, index_error=index_error)

    # Above autograd, where a mended copy is the one that backward gets.

    def mends(self, group: str, on_gpu: bool) -> bool:
        return bool(self.tolerate) and group == "losses"

    def mend(
        self, origin: Origin, site: CallSite, bounds: Bounds, args: Arguments, device: int
    ) -> Arguments | OutOfRangeError:
        """Wait, and give the arguments to run the operator on."""
        if not (finding := self.checker.wait(origin, site, bounds, args, device)):
            return args
        outcome = message.CUDA_SURVIVED if device >= 0 else None
        # On the CPU, torch's own error is an IndexError.
        error = self.settle(finding, finding.good is not None, outcome, index_error=device < 0)
        return error or _with_target(args, reference.mended(bounds[0]))

    def mend_again(self, bounds: Bounds, args: Arguments) -> Arguments:
        """For a checkpoint, whose first run has been counted."""
        if self.inbox.has_mended and bounds[0].role is roles.TARGET and not reference.is_clean(bounds[0]):
            return _with_target(args, reference.mended(bounds[0]))
        return args

    def settle(self, finding: Finding, any_left: bool, outcome: str | None, *, index_error: bool = False) -> Verdict:
        """Tolerate it, or give the error."""
        self.inbox.has_mended = True
        if why := self._why_not(finding, any_left):
            return self.error(finding, outcome, why=why, index_error=index_error)
        self.inbox.tolerated += 1
        number = f"{self.inbox.tolerated} of {self.tolerate}"
        warn(f"gpuguard tolerated bad targets ({number}): {self.inbox.text(finding, message.TOLERATED)}")
        return None

    def _why_not(self, finding: Finding, any_left: bool) -> str | None:
        if finding.role is roles.ID:
            return message.NO_STAND_IN
        if finding.role is not roles.TARGET or finding.ignored is None:
            return message.NO_IGNORE_INDEX
        if self.inbox.tolerated >= self.tolerate:
            return message.LIMIT_REACHED.format(self.tolerate)
        return None if any_left else message.NOTHING_LEFT


class Record(Mode):
    lets_watch_wait = False

    def waits(self, origin: Origin) -> bool:
        """With no assert to follow, the operator would go out of bounds in silence."""
        return not origin.asserts


class Deferred(Record):
    defers = True
    _MENDED = ("losses", "embeddings")

    def waits(self, origin: Origin) -> bool:
        """A target or an id that gets below autograd could not be made safe."""
        return origin.group in self._MENDED or not origin.asserts

    def check_compiled(self, origin: Origin, site: CallSite, bounds: Bounds, device: int) -> Verdict:
        if origin.asserts and self.checker.record(origin, site, bounds, device):
            return None
        return self.check_now(origin, site, bounds, (), device)

    def mends(self, group: str, on_gpu: bool) -> bool:
        return (on_gpu and group in self._MENDED) or super().mends(group, on_gpu)


class Watched(Mode):
    """For the groups in `watch`. It adds no wait to a program that has chosen to have none."""

    def __init__(self, settings: Settings, checker: Checker) -> None:
        super().__init__(settings, checker)
        self._lets_wait = MODES[settings.mode].lets_watch_wait

    def may_wait(self) -> bool:
        return self._lets_wait and not callsite.is_one_of_several()  # a new wait could hang a pipeline

    def waits(self, origin: Origin) -> bool:
        return False

    def is_settled(self, site: CallSite) -> bool:
        return site.asserts and (site.calls >= WAITS or not self.may_wait())

    def check(self, origin: Origin, site: CallSite, bounds: Bounds, args: Arguments, device: int) -> Verdict:
        if site.calls <= WAITS and self.may_wait():
            return self.check_now(origin, site, bounds, args, device)
        if origin.asserts:
            self.checker.record(origin, site, bounds, device)
        return None

    def skipped(self) -> None:
        """Nobody asked for this check."""


MODES: dict[str, type[Mode]] = {"strict": Mode, "record": Record, "deferred": Deferred}
