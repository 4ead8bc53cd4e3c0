"""The session: the settings in force, and the guards that they turn on and off."""

import importlib
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _settings, _state
from ._guard import Guard, GuardStatus
from ._imports import when_imported
from ._settings import Settings
from ._status import Status

if TYPE_CHECKING:
    from ._explain.hooks import ExplainGuard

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


class _Module(Guard):
    def __init__(self, name: str) -> None:
        self.module = importlib.import_module(f"gpuguard.{name}")
        self.start, self.stop = self.module.start, self.module.stop  # type: ignore[method-assign]

    def status(self) -> GuardStatus:
        if self.name in _state.failures:
            return GuardStatus("failed", _state.failures[self.name])
        return self.module.status()  # type: ignore[no-any-return]


@_row(lambda s: s.launch_blocking, "launch_blocking=False")
def _launch_blocking(session: "Session") -> Guard:
    from ._cuda.blocking import BlockingGuard

    return BlockingGuard()


@_row(lambda s: s.caches, "caches=False")
def _caches(session: "Session") -> Guard:
    from ._caches.guard import CachesGuard

    return CachesGuard()


@_row(lambda s: "cupy" in s.caches, "'cupy' is not among the caches")
def _cupy(session: "Session") -> Guard:
    from ._caches.libraries.cupy import CupyGuard

    return CupyGuard()


@_row(lambda s: s.checks, "checks=()", "torch")
def _checks(session: "Session") -> Guard:
    return _Module("_torch.intercept")


@_row(lambda s: s.checks and s.kernel == "fused", "kernel='torch', or nothing is checked")
def _kernel(session: "Session") -> Guard:
    return _Module("_cuda")


@_row(
    lambda s: s.checks and s.compiled,
    "compiled code is unchecked; compiled=True checks it",
    "torch._inductor.compile_fx",
)
def _compiled(session: "Session") -> Guard:
    return _Module("_torch.compiled")


@_row(lambda s: s.context, "context=False", "torch")
def _context(session: "Session") -> Guard:
    return _Module("_torch.context")


# Even with explain=False it delivers the findings that come late, and tells explain() the settings.
@_row(lambda s: True, "explain=False")
def _explain(session: "Session") -> Guard:
    from ._explain.hooks import ExplainGuard

    def damaged_entry(error: BaseException) -> str | None:
        from ._caches.culprit import note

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

    def install(self, arguments: Chosen) -> None:
        if _settings.disabled():
            return self.uninstall()
        chosen = _settings.from_variables(_settings.FIELDS.keys() - arguments.keys()) | arguments
        Settings.of(chosen)  # a bad combination must change nothing
        with self._lock:
            self._installed = chosen
            return self._apply()

    def uninstall(self) -> None:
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
        self.annotate(error)
        with self._lock:
            if own := [index for index, scope in enumerate(self._scopes) if scope.owner is owner]:
                del self._scopes[own[-1]]
                self._apply()

    def annotate(self, error: BaseException | None) -> None:
        """Add gpuguard's note to an error that is about to be shown."""
        explainer: ExplainGuard | None = self._working("explain")
        if explainer:
            explainer.annotate(error)

    def late_reports(self, context_lost: bool) -> list[tuple[str, bool]]:
        """The findings that may lie behind a late CUDA error, each with whether it surely is the cause."""
        from ._checks import recorded

        return [(text, True) for text in recorded.poll()]

    def status(self) -> Status:
        from ._caches.guard import CachesGuard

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
        _state.settings = self.settings
        for name, row in _ROWS.items():
            try:
                if self.settings and row.wanted(self.settings) and self._is_imported(row.waits_for):
                    self._start(name, self.settings)
                else:
                    self._stop(name)
            except Exception as error:
                self._broken.add(name)
                self._adopt(name, self.guards.get(name) or Guard()).fail(error)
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
        for guard in self.guards.values():
            guard.after_fork()


session = Session()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=session.after_fork)
