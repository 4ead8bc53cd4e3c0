"""The session, which holds the settings in force and turns guards on and off to match.

Each guard has one row below: when it is wanted, and how it is made. A guard and whatever it shares with others are
imported only then, which keeps `install()` fast.
"""

import functools
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _settings
from ._checks.deferred.charges import Charges
from ._errors import OutOfRangeError
from ._guard import Guard, GuardStatus
from ._imports import when_imported
from ._kernel.loader import KernelGuard
from ._settings import GROUPS, Settings
from ._status import Status
from ._torch.private.dynamo import COMPILE_MODULE

if TYPE_CHECKING:
    from ._checks.shared_state import SharedState
    from ._findings.non_finite import NonFiniteFinding
    from ._findings.out_of_range import OutOfRangeFinding
    from ._findings.sample import Sample
    from ._torch.engine import SharedEngine
    from ._torch.hooks import Hooks

#: The settings that an argument, a variable or a scope has given. The others have their defaults.
Chosen = dict[str, Any]
CreateGuard = Callable[["Session"], Guard]


class _Row(NamedTuple):
    create: CreateGuard
    is_wanted: Callable[[Settings], object]
    #: What `status()` says while it is not wanted.
    why_off: str
    #: A module that the program must have imported before the guard can start.
    waits_for: str | None


#: By the guard's name in `status()`, in the order in which they start.
_ROWS: dict[str, _Row] = {}


def _row(
    name: str, is_wanted: Callable[[Settings], object], why_off: str, waits_for: str | None = None
) -> Callable[[CreateGuard], CreateGuard]:
    def declare(create: CreateGuard) -> CreateGuard:
        _ROWS[name] = _Row(create, is_wanted, why_off, waits_for)
        return create

    return declare


@_row("launch_blocking", lambda s: s.launch_blocking, "launch_blocking=False")
def _launch_blocking(session: "Session") -> Guard:
    from ._cuda.blocking import BlockingGuard

    return BlockingGuard()


@_row("caches", lambda s: s.caches, "caches=False")
def _caches(session: "Session") -> Guard:
    from ._caches.repair import CachesGuard

    return CachesGuard()


@_row("cupy", lambda s: "cupy" in s.caches, "'cupy' is not among the caches")
def _cupy(session: "Session") -> Guard:
    from ._caches.cupy_fixes import CupyGuard

    return CupyGuard()


@_row("checks", lambda s: s.checks, "checks=()", "torch")
def _checks(session: "Session") -> Guard:
    from ._checks.eager_guards import ChecksGuard

    return ChecksGuard(session.ranges, session.hooks)


@_row(
    "mending", lambda s: s.checks and (s.mode == "deferred" or s.tolerate), "nothing is deferred or tolerated", "torch"
)
def _sanitizing(session: "Session") -> Guard:
    from ._checks.deferred.sanitizing_guard import SanitizingGuard

    return SanitizingGuard(session.ranges, session.hooks, session.engine, session)


@_row("watch", lambda s: s.watched, "nothing is watched that is not checked", "torch")
def _watch(session: "Session") -> Guard:
    from ._checks.eager_guards import WatchGuard

    return WatchGuard(session.ranges, session.hooks)


@_row("kernel", lambda s: (s.checks or s.watch) and s.kernel == "fused", "kernel='torch', or nothing is checked")
def _kernel(session: "Session") -> Guard:
    return session.kernel


@_row(
    "compiled",
    lambda s: (s.checks or s.watch) and s.compiled,
    "compiled code is unchecked; compiled=True checks it",
    COMPILE_MODULE,
)
def _compiled(session: "Session") -> Guard:
    from ._checks.compiled import CompiledGuard

    return CompiledGuard(session.ranges, session.hooks)


@_row(
    "samples",
    lambda s: s.samples and (s.checks or s.watch or s.nan != "off"),
    "samples=False, or nothing is checked",
    "torch",
)
def _samples(session: "Session") -> Guard:
    from ._record.recorder import Recorder

    return Recorder()


@_row("nan", lambda s: s.nan != "off", "nan='off'", "torch")
def _nan(session: "Session") -> Guard:
    from ._nan.nan_guard import NanGuard

    return NanGuard(session.engine, functools.partial(session._active_guard, "samples"), session.ranges.loss_sync.take)


@_row("context", lambda s: s.context, "context=False", "torch")
def _context(session: "Session") -> Guard:
    from ._cuda.context import ContextGuard

    return ContextGuard(session.engine)


# Even with explain=False, it is needed to deliver asynchronous findings.
@_row("explain", lambda s: True, "explain=False")
def _explain(session: "Session") -> Guard:
    from ._diagnose.notes.annotate import ExplainGuard

    def damaged_entry(error: BaseException) -> str | None:
        from ._caches.damaged_entry import note

        return note(error)

    def tolerated_label(error: BaseException) -> str | None:
        guard = session._guard("mending")
        if guard is None:
            return None
        from ._diagnose.notes.after_tolerate import tolerated_label_note

        return tolerated_label_note(error, guard.sanitizer.recently_tolerated)

    def find_lead() -> str | None:
        recorder = session._active_guard("samples")
        if recorder is None:
            return None
        from ._diagnose.lead import lead

        return lead.find_lead(recorder.batches())

    return ExplainGuard(session, note_makers=[damaged_entry, tolerated_label], find_lead=find_lead)


class _Scope(NamedTuple):
    """An open `guard()` block."""

    owner: object
    chosen: Chosen
    #: The variables' settings, which lie under `chosen` unless `install()` has given others.
    variables: Chosen
    #: What `tolerate` has been charged for inside it.
    charged: Charges


class Session:
    def __init__(self) -> None:
        #: The settings in force, or None while gpuguard is off.
        self.settings: Settings | None = None
        self.chosen: Chosen = {}
        #: The guards that have been wanted so far, by name.
        self.guards: dict[str, Guard] = {}
        #: `check_targets` uses it too, with or without `install()`.
        self.kernel = KernelGuard()
        self._lock = threading.RLock()
        self._installed: Chosen | None = None
        self._charged_since_install = Charges()
        self._scopes: list[_Scope] = []
        self._could_not_start: set[str] = set()
        #: For each module that a guard waits for, whether it has been imported.
        self._is_imported: dict[str, bool] = {}
        self._ranges: SharedState | None = None
        self._hooks: Hooks | None = None
        self._add_guard("kernel", self.kernel)

    # What guards share

    @property
    def ranges(self) -> "SharedState":
        from ._checks.reporter import Reporter
        from ._checks.shared_state import SharedState

        with self._lock:
            self._ranges = self._ranges or SharedState(self.kernel, Reporter(self._find_sample, self._find_origin))
            return self._ranges

    @property
    def hooks(self) -> "Hooks":
        from ._torch.hooks import Hooks

        self._hooks = self._hooks or Hooks()
        return self._hooks

    @functools.cached_property
    def engine(self) -> "SharedEngine":
        from ._torch.engine import SharedEngine

        return SharedEngine()

    def uses_kernel(self) -> bool:
        """Return whether `check_targets` may use the fused kernel. Without `install()`, the variables decide."""
        if self.settings:
            return self.settings.kernel == "fused"
        return not _settings.disabled() and Settings.of(_settings.from_variables(["kernel"])).kernel == "fused"

    # What one guard asks of another

    def _guard(self, name: str) -> Any:
        """Return a guard that has been started at some time, or None."""
        return None if name in self._could_not_start else self.guards.get(name)

    def _active_guard(self, name: str) -> Any:
        guard = self._guard(name)
        return guard if guard and guard.settings else None

    def _find_sample(self, finding: "OutOfRangeFinding", values: Any) -> "Sample | None":
        recorder = self._active_guard("samples")
        if recorder is None or not finding.kind.may_come_from_data:
            return None
        from ._diagnose.samples.matching import BadValue

        facts = (finding.value, finding.position, finding.shape, finding.low, finding.high, finding.ignored)
        sample: Sample | None = recorder.find_sample(BadValue(*facts, values))
        return sample

    def _find_origin(self, tensor: Any) -> "NonFiniteFinding | None":
        nan_guard = self._active_guard("nan")
        return nan_guard.find_origin(tensor) if nan_guard else None

    @property
    def charged(self) -> Charges:
        """What `tolerate` has been charged for, in the innermost scope or else since the latest `install()`."""
        return self._scopes[-1].charged if self._scopes else self._charged_since_install

    def newest_batch(self) -> int:
        """Return the number of the latest batch that any loader has delivered, or 0."""
        recorder = self._active_guard("samples")
        return recorder.newest_number if recorder else 0

    def annotate(self, error: BaseException | None) -> None:
        """Add gpuguard's note to an error that is about to be shown."""
        explain_guard = self._guard("explain")
        if explain_guard:
            explain_guard.annotate(error)

    def late_reports(self, context_lost: bool, brief: bool = False) -> list[tuple[str, bool]]:
        """Return the findings that may lie behind an asynchronous error, each with whether it surely is the cause."""
        return self._ranges.async_findings.notes_for_error(context_lost, brief) if self._ranges else []

    # Changing the settings

    def install(self, arguments: Chosen) -> None:
        if _settings.disabled():
            self.uninstall()
            return
        chosen = _settings.from_variables(_settings.FIELDS.keys() - arguments.keys()) | arguments
        Settings.of(chosen)  # A bad combination raises here, before anything has changed.
        with self._lock:
            self._installed = chosen
            self._charged_since_install = Charges()
            self._apply()

    def uninstall(self) -> None:
        try:
            self._flush_pending(self._installed, None)
        finally:
            with self._lock:
                self._installed = None
                self._apply()
                nan_guard = self._guard("nan")
                if nan_guard and not self._scopes:
                    nan_guard.start_over()

    def open(self, owner: object, arguments: Chosen) -> None:
        """Open a scope."""
        if _settings.disabled():
            return
        variables = _settings.from_variables(_settings.FIELDS.keys() - arguments.keys())
        chosen = {
            "checks": variables.get("checks", GROUPS),
            "mode": variables.get("mode", "strict"),
            "tolerate": 0,  # A variable that lets a job tolerate bad targets must not make its tests do so.
            **arguments,
        }
        Settings.of(chosen)  # A bad combination raises here, before anything has changed.
        with self._lock:
            self._scopes.append(_Scope(owner, chosen, variables, Charges()))
            self._apply()

    def close(self, owner: object, error: BaseException | None) -> None:
        """Close the owner's newest scope. `error` is the exception that is leaving it, if there is one."""
        __tracebackhide__ = True
        self.annotate(error)
        closing = next((scope for scope in reversed(self._scopes) if scope.owner is owner), None)
        try:
            self._flush_pending(closing.chosen if closing else None, error)
        finally:
            with self._lock:
                self._scopes = [scope for scope in self._scopes if scope is not closing]
                self._apply()

    @property
    def in_scope(self) -> bool:
        return bool(self._scopes)

    def _flush_pending(self, ending: Chosen | None, error: BaseException | None) -> None:
        """As deferred settings end, raise what their checks have found, or add it to the error that is on its way."""
        __tracebackhide__ = True
        guard = self._guard("mending")
        if not guard or not ending or ending.get("mode") != "deferred":
            return
        try:
            guard.flush_pending(is_failing=error is not None)
        except RuntimeError as pending_error:
            self.annotate(pending_error)
            if error is None or isinstance(error, GeneratorExit):
                raise
            if isinstance(pending_error, OutOfRangeError):
                error.add_note(f"gpuguard: {pending_error}")

    def _apply(self) -> None:
        """Work out the settings in force, and start or stop each guard to match."""
        chosen = self._installed
        if self._scopes:
            newest = self._scopes[-1]
            chosen = (newest.variables if chosen is None else chosen) | newest.chosen
        self.chosen = chosen or {}
        self.settings = None if chosen is None else Settings.of(chosen)
        for name, row in _ROWS.items():
            try:
                if self.settings and row.is_wanted(self.settings) and self._has_been_imported(row.waits_for):
                    self._start(name, self.settings)
                else:
                    self._stop(name)
            except Exception as error:
                # If the guard could not even be made, a plain Guard holds its failure for `status()`.
                self._add_guard(name, self.guards.get(name) or Guard()).mark_failed(error)
                self._could_not_start.add(name)
                self._stop(name)

    def _add_guard(self, name: str, guard: Guard) -> Guard:
        guard.name = name
        self.guards[name] = guard
        return guard

    def _start(self, name: str, settings: Settings) -> None:
        if name not in self._could_not_start:
            guard = self.guards.get(name) or self._add_guard(name, _ROWS[name].create(self))
            guard.settings = settings
            guard.start(settings)

    def _stop(self, name: str) -> None:
        guard = self.guards.get(name)
        if guard and guard.settings:
            guard.settings = None
            guard.stop()

    def _has_been_imported(self, module_name: str | None) -> bool:
        """Return whether a module is there. If it is not, the settings are applied again when it comes."""
        if module_name is None:
            return True
        if module_name not in self._is_imported:
            self._is_imported[module_name] = False
            when_imported(module_name, self._on_import)
        return self._is_imported[module_name]

    def _on_import(self, module: ModuleType) -> None:
        with self._lock:
            self._is_imported[module.__name__] = True
            self._apply()

    # status()

    def status(self) -> Status:
        from ._caches.repair import CachesGuard

        with self._lock:
            caches: CachesGuard = self._guard("caches") or CachesGuard()
            guards = {name: self._status_of(name, row) for name, row in _ROWS.items()}
            return Status(guards, caches.statuses(), {group: self._state_of_group(group) for group in GROUPS})

    def _status_of(self, name: str, row: _Row) -> GuardStatus:
        guard = self.guards.get(name)
        # `check_targets` can meet a bug while no guard is there, and the reporter's placeholder then holds it.
        placeholder = self._ranges.reporter.guard if self._ranges else None
        for candidate in (guard, placeholder):
            if candidate and candidate.name == name and candidate.failure:
                return GuardStatus("failed", candidate.failure)
        if self.settings is None:
            return GuardStatus("off", "GPUGUARD_DISABLE is set" if _settings.disabled() else "not installed")
        if not row.is_wanted(self.settings):
            return GuardStatus("off", row.why_off)
        return guard.status() if guard else GuardStatus("waiting", f"{row.waits_for} has not been imported")

    def _state_of_group(self, group: str) -> str:
        if self.settings and group in self.settings.checked and "checks" not in self._could_not_start:
            return "checked"
        if self.settings and group in self.settings.watched and "watch" not in self._could_not_start:
            return "watched"
        return "off"

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for part in (self._ranges, self._hooks, *self.guards.values()):
            if part:
                part.after_fork()


session = Session()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=session.after_fork)
