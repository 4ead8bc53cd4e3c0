"""The session: the settings in force, and the guards that they turn on and off."""

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _settings
from ._errors import OutOfRangeError
from ._guard import Guard, GuardStatus
from ._imports import when_imported
from ._kernel.loader import Kernel
from ._settings import Settings
from ._status import Status

if TYPE_CHECKING:
    from ._dispatch.hooks import Hooks
    from ._notes.annotate import ExplainGuard
    from ._ranges.async_findings import Inbox
    from ._report.out_of_range import Finding, Sample

Chosen = dict[str, Any]  # settings that an argument or a variable gave


class _Row(NamedTuple):
    create: "Callable[[Session], Guard]"  # imports the guard, so one that is never wanted costs nothing
    wanted: Callable[[Settings], object]
    when_off: str
    waits_for: str | None  # a module that the user's program must import first


#: By name, in the order in which they start.
_ROWS: dict[str, _Row] = {}


def _row(
    wanted: Callable[[Settings], object], when_off: str, waits_for: str | None = None
) -> "Callable[[Callable[[Session], Guard]], None]":
    def declare(create: "Callable[[Session], Guard]") -> None:
        _ROWS[create.__name__.removeprefix("_")] = _Row(create, wanted, when_off, waits_for)

    return declare


@_row(lambda s: s.launch_blocking, "launch_blocking=False")
def _launch_blocking(session: "Session") -> Guard:
    from ._cuda.blocking import BlockingGuard

    return BlockingGuard()


@_row(lambda s: s.caches, "caches=False")
def _caches(session: "Session") -> Guard:
    from ._caches.repair import CachesGuard

    return CachesGuard()


@_row(lambda s: "cupy" in s.caches, "'cupy' is not among the caches")
def _cupy(session: "Session") -> Guard:
    from ._caches.libraries.cupy import CupyGuard

    return CupyGuard()


@_row(lambda s: s.checks, "checks=()", "torch")
def _checks(session: "Session") -> Guard:
    from ._ranges.eager_guards import ChecksGuard

    return ChecksGuard(session.hooks, session.kernel, session.inbox)


@_row(lambda s: s.checks and (s.mode == "deferred" or s.tolerate), "nothing is deferred or tolerated", "torch")
def _mending(session: "Session") -> Guard:
    from ._deferred.sanitizing_hook import MendingGuard

    return MendingGuard(session.hooks, session.kernel, session.inbox)


@_row(lambda s: s.watched, "nothing is watched that is not checked", "torch")
def _watch(session: "Session") -> Guard:
    from ._ranges.eager_guards import WatchGuard

    return WatchGuard(session.hooks, session.kernel, session.inbox)


@_row(lambda s: (s.checks or s.watch) and s.kernel == "fused", "kernel='torch', or nothing is checked")
def _kernel(session: "Session") -> Guard:
    return session.kernel


@_row(
    lambda s: (s.checks or s.watch) and s.compiled,
    "compiled code is unchecked; compiled=True checks it",
    "torch._inductor.compile_fx",
)
def _compiled(session: "Session") -> Guard:
    from ._ranges.compiled import CompiledGuard

    return CompiledGuard(session.hooks, session.kernel, session.inbox)


@_row(lambda s: s.samples and (s.checks or s.watch), "samples=False, or nothing is checked", "torch")
def _samples(session: "Session") -> Guard:
    from ._data.recording.recorder import SamplesGuard

    return SamplesGuard()


@_row(lambda s: s.context, "context=False", "torch")
def _context(session: "Session") -> Guard:
    from ._cuda.context import ContextGuard

    return ContextGuard()


# Even with explain=False it delivers the findings that come late, and tells explain() the settings.
@_row(lambda s: True, "explain=False")
def _explain(session: "Session") -> Guard:
    from ._notes.annotate import ExplainGuard

    def damaged_entry(error: BaseException) -> str | None:
        from ._caches.damaged_entry import note

        return note(error)

    return ExplainGuard(session, note_makers=[damaged_entry])


class _Scope(NamedTuple):
    owner: object
    chosen: Chosen
    without_install: Chosen


class Session:
    def __init__(self) -> None:
        #: The settings in force, or None while gpuguard is off.
        self.settings: Settings | None = None
        #: The same, but only those that an argument, a variable or a scope gave.
        self.chosen: Chosen = {}
        #: The guards that have been wanted so far.
        self.guards: dict[str, Guard] = {}
        self._lock = threading.RLock()
        self._installed: Chosen | None = None
        self._scopes: list[_Scope] = []
        self._broken: set[str] = set()  # the guards that could not start
        self._imported: dict[str, bool] = {}  # the modules that have an import hook, and whether it has fired
        #: check_targets uses it too, with or without install().
        self.kernel = Kernel()
        self._adopt("kernel", self.kernel)
        self._inbox: Inbox | None = None
        self._hooks: Hooks | None = None

    @property
    def inbox(self) -> "Inbox":
        from ._ranges.async_findings import Inbox

        with self._lock:
            self._inbox = self._inbox or Inbox(self._trace)
            return self._inbox

    @property
    def hooks(self) -> "Hooks":
        from ._dispatch.hooks import Hooks

        self._hooks = self._hooks or Hooks(self.inbox)
        return self._hooks

    def kernel_if_wanted(self) -> Kernel | None:
        if self.settings is None and _settings.disabled():
            return None
        settings = self.settings or Settings.of(_settings.from_variables(["kernel"]))
        return self.kernel if settings.kernel == "fused" else None

    def _trace(self, finding: "Finding", values: object) -> "Sample | None":
        tracer = self._working("samples")
        return tracer.trace(finding, values) if tracer and tracer.settings else None

    def install(self, arguments: Chosen) -> None:
        if _settings.disabled():
            return self.uninstall()
        chosen = _settings.from_variables(_settings.FIELDS.keys() - arguments.keys()) | arguments
        Settings.of(chosen)  # a bad combination must change nothing
        with self._lock:
            self._installed = chosen
            return self._apply()

    def uninstall(self) -> None:
        try:
            self._settle(self._installed, None)
        finally:
            with self._lock:
                self._installed = None
                self._apply()

    def open(self, owner: object, arguments: Chosen) -> None:
        if _settings.disabled():
            return
        variables = _settings.from_variables(_settings.FIELDS.keys() - arguments.keys())
        defaults = {"checks": _settings.GROUPS, "mode": "strict"}
        # A variable that lets a job tolerate bad targets must not make its tests do so.
        chosen = {name: variables.get(name, value) for name, value in defaults.items()} | {"tolerate": 0} | arguments
        Settings.of(chosen)
        with self._lock:
            self._scopes.append(_Scope(owner, chosen, variables))
            self._apply()

    def close(self, owner: object, error: BaseException | None) -> None:
        __tracebackhide__ = True
        self.annotate(error)
        scope = next((scope for scope in reversed(self._scopes) if scope.owner is owner), None)
        try:
            self._settle(scope and scope.chosen, error)
        finally:
            with self._lock:
                self._scopes = [each for each in self._scopes if each is not scope]
                self._apply()

    def _settle(self, ending: Chosen | None, error: BaseException | None) -> None:
        """Raise what deferred checks have found, or add it to the error that is on its way."""
        __tracebackhide__ = True
        if ending and ending.get("mode") == "deferred" and (mending := self._working("mending")):
            try:
                mending.barrier.settle(everyone=True, ending=error is not None)
            except RuntimeError as late:
                self.annotate(late)
                if error is None or isinstance(error, GeneratorExit):
                    raise
                if isinstance(late, OutOfRangeError):
                    error.add_note(f"gpuguard: {late}")

    @property
    def in_scope(self) -> bool:
        return bool(self._scopes)

    def annotate(self, error: BaseException | None) -> None:
        """Add gpuguard's note to an error that is about to be shown."""
        explainer: ExplainGuard | None = self._working("explain")
        if explainer:
            explainer.annotate(error)

    def late_reports(self, context_lost: bool) -> list[tuple[str, bool]]:
        """The findings that may lie behind a late CUDA error, each with whether it surely is the cause."""
        return self._inbox.late_reports(context_lost) if self._inbox else []

    def status(self) -> Status:
        from ._caches.repair import CachesGuard

        with self._lock:
            caches: CachesGuard = self._working("caches") or CachesGuard()
            return Status({name: self._status_of(name, row) for name, row in _ROWS.items()}, caches.statuses())

    def _working(self, name: str) -> Any:
        return None if name in self._broken else self.guards.get(name)

    def _status_of(self, name: str, row: _Row) -> GuardStatus:
        guard = self.guards.get(name)
        if guard and guard.failure:
            return GuardStatus("failed", guard.failure)
        if self.settings is None:
            return GuardStatus("off", "GPUGUARD_DISABLE is set" if _settings.disabled() else "not installed")
        if not row.wanted(self.settings):
            return GuardStatus("off", row.when_off)
        return guard.status() if guard else GuardStatus("waiting", f"{row.waits_for} has not been imported")

    def _apply(self) -> None:
        chosen = self._installed
        if self._scopes:
            scope = self._scopes[-1]
            chosen = (scope.without_install if chosen is None else chosen) | scope.chosen
        self.chosen, self.settings = chosen or {}, None if chosen is None else Settings.of(chosen)
        for name, row in _ROWS.items():
            try:
                if self.settings and row.wanted(self.settings) and self._is_imported(row.waits_for):
                    self._start(name, self.settings)
                else:
                    self._stop(name)
            except Exception as error:
                self._adopt(name, self.guards.get(name) or Guard()).fail(error)
                self._broken.add(name)
                self._stop(name)

    def _adopt(self, name: str, guard: Guard) -> Guard:
        guard.name, self.guards[name] = name, guard
        return guard

    def _start(self, name: str, settings: Settings) -> None:
        if name not in self._broken:
            guard = self.guards.get(name) or self._adopt(name, _ROWS[name].create(self))
            guard.settings = settings
            guard.start(settings)

    def _stop(self, name: str) -> None:
        if (guard := self.guards.get(name)) and guard.settings:
            guard.settings = None
            guard.stop()

    def _is_imported(self, name: str | None) -> bool:
        def on_import(module: ModuleType) -> None:
            with self._lock:
                self._imported[module.__name__] = True
                self._apply()

        if name is not None and name not in self._imported:
            self._imported[name] = False
            when_imported(name, on_import)
        return name is None or self._imported[name]

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for part in (self._inbox, self._hooks, *self.guards.values()):
            if part:
                part.after_fork()


session = Session()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=session.after_fork)
