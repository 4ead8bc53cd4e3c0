"""The guards that check torch's operators for values that are out of range."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import _settings
from .._checks.deferred.charges import Charges
from .._guard import Guard
from .._kernel.loader import KernelGuard
from .._torch.private.dynamo import COMPILE_MODULE
from . import nan
from .record import recorder
from .row import Host, engine, hooks, row

if TYPE_CHECKING:
    from .._checks.deferred.sanitizing_guard import SanitizingGuard
    from .._checks.shared_state import SharedState
    from .._findings.out_of_range import OutOfRangeFinding
    from .._findings.sample import Sample


def kernel_guard(host: Host) -> KernelGuard:
    """`check_targets` uses it too, with or without `install()`."""
    guard = KernelGuard()
    guard.name = "kernel"
    return guard


def shared_state(host: Host) -> "SharedState":
    from .._checks.reporter import Reporter
    from .._checks.shared_state import SharedState

    reporter = Reporter(functools.partial(_find_sample, host), functools.partial(nan.find_origin, host))
    return SharedState(host.shared(kernel_guard), reporter)


def _find_sample(host: Host, finding: "OutOfRangeFinding", values: Any) -> "Sample | None":
    record = host.active(recorder)
    if record is None or not finding.kind.may_come_from_data:
        return None
    from .._diagnose.samples.matching import BadValue

    facts = (finding.value, finding.position, finding.shape, finding.low, finding.high, finding.ignored)
    return record.find_sample(BadValue(*facts, values))


class _Job:
    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def charged(self) -> Charges:
        charges: Charges = self._host.scope_state.setdefault(Charges, Charges())
        return charges

    def newest_batch(self) -> int:
        record = self._host.active(recorder)
        return record.newest_number if record else 0


@row("checks", lambda s: s.checked, "checks=()", "torch")
def checks(host: Host) -> Guard:
    from .._checks.eager_guards import ChecksGuard

    return ChecksGuard(host.shared(shared_state), host.shared(hooks))


@row(
    "mending", lambda s: s.checked and (s.mode == "deferred" or s.tolerate), "nothing is deferred or tolerated", "torch"
)
def sanitizing(host: Host) -> "SanitizingGuard":
    from .._checks.deferred.sanitizing_guard import SanitizingGuard

    return SanitizingGuard(host.shared(shared_state), host.shared(hooks), host.shared(engine), _Job(host))


@row("watch", lambda s: s.watched, "nothing is watched that is not checked", "torch")
def watch(host: Host) -> Guard:
    from .._checks.eager_guards import WatchGuard

    return WatchGuard(host.shared(shared_state), host.shared(hooks))


@row("kernel", lambda s: (s.checks or s.watch) and s.kernel == "fused", "kernel='torch', or nothing is checked")
def kernel(host: Host) -> Guard:
    return host.shared(kernel_guard)


@row(
    "compiled",
    lambda s: (s.checked or s.watch) and s.compiled,
    "compiled code is unchecked; compiled=True checks it",
    COMPILE_MODULE,
)
def compiled(host: Host) -> Guard:
    from .._checks.compiled import CompiledGuard

    return CompiledGuard(host.shared(shared_state), host.shared(hooks))


ROWS = (checks, sanitizing, watch, kernel, compiled)


def check_targets(host: Host, targets: Any, num_classes: int, ignore_index: int | None, name: object) -> None:
    """Do the work of `gpuguard.check_targets`. Without `install()`, the variables say whether to use the kernel."""
    __tracebackhide__ = True
    from .._checks.targets import find_bad_target

    if host.settings:
        uses_kernel = host.settings.kernel == "fused"
    else:
        uses_kernel = not _settings.disabled() and _settings.from_variables(["kernel"]).get("kernel") != "torch"
    shared = host.shared(shared_state)
    finding = find_bad_target(targets, num_classes, ignore_index, shared, uses_kernel)
    if finding:
        raise shared.reporter.error(finding._replace(name=None if name is None else str(name)), None)


def flush_pending(host: Host, ending: Mapping[str, Any], *, is_failing: bool) -> None:
    """As deferred settings end, raise what their checks have found."""
    __tracebackhide__ = True
    guard = host.started(sanitizing)
    if guard and ending.get("mode") == "deferred":
        guard.flush_pending(is_failing=is_failing)


def late_reports(host: Host, context_lost: bool, brief: bool = False) -> list[tuple[str, bool]]:
    """Return the findings that may lie behind an asynchronous error, each with whether it surely is the cause."""
    shared = host.existing(shared_state)
    return shared.async_findings.notes_for_error(context_lost, brief) if shared else []


def note_for(host: Host, error: BaseException) -> str | None:
    """Return a note for an error that a tolerated label may have caused."""
    guard = host.started(sanitizing)
    if guard is None:
        return None
    from .._diagnose.notes.after_tolerate import tolerated_label_note

    return tolerated_label_note(error, guard.sanitizer.recently_tolerated)


def guards_without_install(host: Host) -> list[Guard]:
    """Return the guards that hold a bug which `check_targets` met while gpuguard was off."""
    shared = host.existing(shared_state)
    return [shared.kernel, shared.reporter.guard] if shared else []


def state_of_group(host: Host, group: str) -> str:
    """Return what `status()` says of a group of torch's operators."""
    if host.settings and group in host.settings.checked and not host.could_not_start(checks):
        return "checked"
    if host.settings and group in host.settings.watched and not host.could_not_start(watch):
        return "watched"
    return "off"
