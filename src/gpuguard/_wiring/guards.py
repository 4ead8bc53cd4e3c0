"""The table of guards. Each row says when its guard is wanted, builds it, and hands it what it needs."""

import errno
import functools
from typing import TYPE_CHECKING, Any

from .._guard import Guard
from .._kernel.loader import KernelGuard
from .._torch.private.dynamo import COMPILE_MODULE
from .row import Host, Row, row

if TYPE_CHECKING:
    from .._caches.repair import CachesGuard
    from .._checks.deferred.sanitizing_guard import SanitizingGuard
    from .._checks.reporter import Evidence
    from .._checks.shared import SharedState
    from .._checks.training_watch import TrainingWatchGuard
    from .._diagnose.nan.reporter import NanReporter
    from .._findings.non_finite import NonFiniteFinding
    from .._findings.out_of_range import OutOfRangeFinding
    from .._nan.nan_guard import NanGuard
    from .._record.delivery import Delivery
    from .._record.failures import Failure
    from .._record.recorder import Recorder
    from .._torch.engine import SharedEngine
    from .._torch.hooks import Hooks


def engine(host: Host) -> "SharedEngine":
    from .._torch.engine import SharedEngine

    return SharedEngine()


def hooks(host: Host) -> "Hooks":
    from .._torch.hooks import Hooks

    return Hooks()


# These prevent a failure of the set-up, and have no findings.


@row("launch_blocking", lambda s: s.launch_blocking, "launch_blocking=False")
def launch_blocking(host: Host) -> Guard:
    from .._cuda.blocking import BlockingGuard

    return BlockingGuard()


@row("caches", lambda s: s.caches, "caches=False")
def caches(host: Host) -> "CachesGuard":
    from .._caches.repair import CachesGuard

    return CachesGuard()


@row("cupy", lambda s: "cupy" in s.caches, "'cupy' is not among the caches")
def cupy_fixes(host: Host) -> Guard:
    from .._caches.repair import CupyGuard

    return CupyGuard()


@row("context", lambda s: s.context, "context=False", "torch")
def context(host: Host) -> Guard:
    from .._cuda.context import ContextGuard

    return ContextGuard(host.shared(engine))


# These look for values that are out of range.


def kernel_guard(host: Host) -> KernelGuard:
    """`check_targets` uses it too, with or without `install()`."""
    guard = KernelGuard()
    guard.name = "kernel"
    return guard


def shared_state(host: Host) -> "SharedState":
    from .._checks.reporter import Reporter
    from .._checks.shared import SharedState

    return SharedState(host.shared(kernel_guard), Reporter(functools.partial(_diagnose, host)))


def _diagnose(
    host: Host, finding: "OutOfRangeFinding", evidence: "Evidence | None", guard: Guard
) -> "OutOfRangeFinding":
    try:
        from .._diagnose.bad_value import Job, diagnose
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        return finding  # A process that can open no more files still gets the facts.
    job = Job(functools.partial(deliveries, host), functools.partial(find_origin, host))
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

    return SanitizingGuard(host.shared(shared_state), host.shared(hooks), host.shared(engine), lambda: host.charges)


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


@row("cupy_indexing", lambda s: "cupy" in s.checks, "'cupy' is not among the checks", "cupy")
def cupy_indexing(host: Host) -> Guard:
    from .._checks.cupy.guard import CupyIndexingGuard

    return CupyIndexingGuard(host.shared(shared_state))


# These follow the batches and the loss.


def explain_loader_failure(failure: "Failure") -> None:
    from .._diagnose.files.loader_failures import explain_failure

    explain_failure(failure)


@row(
    "samples",
    lambda s: s.samples and (s.checked or s.watch or s.nan != "off"),
    "samples=False, or nothing is checked",
    "torch",
)
def recorder(host: Host) -> "Recorder":
    from .._record.recorder import Recorder

    return Recorder(explain_loader_failure)


def deliveries(host: Host) -> list["Delivery"]:
    record = host.active(recorder)
    return record.deliveries() if record else []


@row("nan", lambda s: s.nan != "off", "nan='off'", "torch")
def nan(host: Host) -> "NanGuard":
    from .._nan.nan_guard import NanGuard

    return NanGuard(host.shared(engine), functools.partial(_make_reporter, host))


def _make_reporter(host: Host, guard: "NanGuard") -> "NanReporter":
    from .._diagnose.nan.reporter import NanReporter

    return NanReporter(guard, deliveries(host))


def find_origin(host: Host, tensor: Any, subject: str = "it", *, needs_graph: bool = True) -> "NonFiniteFinding | None":
    """Return where the NaN or the infinity in a tensor of the running forward pass began."""
    guard = host.active(nan)
    if guard:
        with guard.contain_internal_errors():
            return _make_reporter(host, guard).find_origin(tensor, subject, needs_graph=needs_graph)
    return None


#: In the order in which the guards start.
ROWS: tuple[Row[Guard], ...] = (
    *(launch_blocking, caches, cupy_fixes, context),
    *(checks, sanitizing, watch, training_watch, kernel, compiled, cupy_indexing),
    *(recorder, nan),
)
