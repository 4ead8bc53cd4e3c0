"""The guards that check torch's operators for values that are out of range."""

import errno
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from .. import _settings
from .._guard import Guard
from .._kernel.loader import KernelGuard
from .._torch.private.dynamo import COMPILE_MODULE
from . import nan
from .record import recorder
from .row import Host, engine, hooks, row

if TYPE_CHECKING:
    from .._checks.deferred.sanitizing_guard import SanitizingGuard
    from .._checks.reporter import Evidence
    from .._checks.shared import SharedState
    from .._checks.training_watch import TrainingWatchGuard
    from .._findings.out_of_range import OutOfRangeFinding
    from .._record.delivery import Delivery


def kernel_guard(host: Host) -> KernelGuard:
    """`check_targets` uses it too, with or without `install()`."""
    guard = KernelGuard()
    guard.name = "kernel"
    return guard


def shared_state(host: Host) -> "SharedState":
    from .._checks.reporter import Reporter
    from .._checks.shared import SharedState

    return SharedState(host.shared(kernel_guard), Reporter(functools.partial(_diagnose, host)))


def _deliveries(host: Host) -> list["Delivery"]:
    record = host.active(recorder)
    return record.deliveries() if record else []


def _diagnose(
    host: Host, finding: "OutOfRangeFinding", evidence: "Evidence | None", guard: Guard
) -> "OutOfRangeFinding":
    try:
        from .._diagnose.bad_value import Job, diagnose
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        return finding  # A process that can open no more files still gets the facts.
    job = Job(functools.partial(_deliveries, host), functools.partial(nan.find_origin, host))
    return diagnose(job, finding, evidence, guard)


@row("checks", lambda s: s.checked, "checks=()", "torch")
def checks(host: Host) -> Guard:
    from .._checks.eager_guards import ChecksGuard

    return ChecksGuard(host.shared(shared_state), host.shared(hooks))


@row(
    "mending", lambda s: s.checked and (s.mode == "deferred" or s.tolerate), "nothing is deferred or tolerated", "torch"
)
def sanitizing(host: Host) -> "SanitizingGuard":
    from .._checks.deferred.sanitizing_guard import SanitizingGuard

    def charges() -> set[object]:
        return cast(set[object], host.scope_state.setdefault(SanitizingGuard, set()))

    return SanitizingGuard(host.shared(shared_state), host.shared(hooks), host.shared(engine), charges)


@row("watch", lambda s: s.watched, "nothing is watched that is not checked", "torch")
def watch(host: Host) -> Guard:
    from .._checks.eager_guards import WatchGuard

    return WatchGuard(host.shared(shared_state), host.shared(hooks))


@row("indexing", lambda s: s.watches_indexing_in_training, "checks or watch was given", "torch")
def training_watch(host: Host) -> "TrainingWatchGuard":
    from .._checks.training_watch import TrainingWatchGuard

    return TrainingWatchGuard(host.shared(shared_state), host.shared(hooks), host.shared(engine))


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


ROWS = (checks, sanitizing, watch, training_watch, kernel, compiled)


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


def late_reports(host: Host, context_lost: bool) -> list[tuple[str, bool]]:
    """Return the findings that may lie behind an asynchronous error, each with whether it surely is the cause."""
    shared = host.existing(shared_state)
    return shared.async_findings.notes_for_error(context_lost) if shared else []


def note_for(host: Host, error: BaseException) -> str | None:
    """Return a note for an error that a tolerated label may have caused."""
    guard = host.started(sanitizing)
    finding = guard.latest_tolerated() if guard else None
    if finding is None:
        return None
    from .._diagnose.notes.after_tolerate import tolerated_label_note

    return tolerated_label_note(error, finding, _deliveries(host))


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
    waits_for_training = group == "indexing" and host.settings and host.settings.watches_indexing_in_training
    if waits_for_training and not host.could_not_start(training_watch):
        guard = host.started(training_watch)
        return "watched" if guard and guard.has_seen_training else "waiting"
    return "off"
