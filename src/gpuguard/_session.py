"""The session, which holds the settings in force and turns guards on and off to match."""

import os
from types import ModuleType
from typing import Any, NamedTuple

from . import _settings
from ._errors import OutOfRangeError
from ._findings.journal import journal
from ._guard import Guard, GuardStatus
from ._imports import when_imported
from ._settings import GROUPS, Settings
from ._status import Status
from ._torch import clock
from ._wiring import guards, notes
from ._wiring.row import Host, Row

#: The settings that an argument, a variable or a scope has given. The others have their defaults.
Chosen = dict[str, Any]

_ROWS = (*guards.ROWS, notes.explain)


class _Scope(NamedTuple):
    """An open `guard()` block."""

    owner: object
    chosen: Chosen
    #: The variables' settings, which lie under `chosen` unless `install()` has given others.
    variables: Chosen
    charges: set[object]


class Session(Host):
    def __init__(self) -> None:
        super().__init__()
        self._installed: Chosen | None = None
        self._charges_since_install: set[object] = set()
        self._scopes: list[_Scope] = []
        #: For each module that a guard waits for, whether it has been imported.
        self._is_imported: dict[str, bool] = {}

    def install(self, arguments: Chosen) -> None:
        if _settings.disabled():
            self.uninstall()
            return
        chosen = _settings.from_variables(_settings.FIELDS.keys() - arguments.keys()) | arguments
        Settings.of(chosen)  # A bad combination raises here, before anything has changed.
        with self._lock:
            self._installed = chosen
            self._charges_since_install = set()
            self._start_over()
            self._apply()

    def uninstall(self) -> None:
        try:
            self._flush_pending(self._installed, None)
        finally:
            with self._lock:
                self._installed = None
                self._apply()
                if not self._scopes:
                    clock.backward_passes = 0
                    self._start_over()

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
            self._scopes.append(_Scope(owner, chosen, variables, set()))
            self._apply()

    def close(self, owner: object, error: BaseException | None) -> None:
        """Close the owner's newest scope. `error` is the exception that is leaving it, if there is one."""
        __tracebackhide__ = True
        closing = next((scope for scope in reversed(self._scopes) if scope.owner is owner), None)
        try:
            self.annotate(error)
            self._flush_pending(closing.chosen if closing else None, error)
        finally:
            with self._lock:
                self._scopes = [scope for scope in self._scopes if scope is not closing]
                self._apply()

    def annotate(self, error: BaseException | None) -> None:
        """Add gpuguard's note to an error that is about to be shown."""
        if guard := self.started(notes.explain):
            guard.annotate(error)

    def _flush_pending(self, ending: Chosen | None, error: BaseException | None) -> None:
        """As deferred settings end, raise what their checks have found, or add it to the error that is on its way."""
        __tracebackhide__ = True
        guard = self.started(guards.sanitizing)
        try:
            if guard and ending and ending.get("mode") == "deferred":
                guard.flush_pending(is_failing=error is not None)
        except RuntimeError as pending_error:
            self.annotate(pending_error)
            if error is None or isinstance(error, GeneratorExit):
                raise
            if isinstance(pending_error, OutOfRangeError):
                error.add_note(f"gpuguard: {pending_error}")

    def _start_over(self) -> None:
        for guard in self.guards.values():
            with guard.contain_internal_errors():
                guard.start_over()
        journal.start_over()

    def _apply(self) -> None:
        """Work out the settings in force, and start or stop each guard to match."""
        chosen = self._installed
        if self._scopes:
            newest = self._scopes[-1]
            chosen = (newest.variables if chosen is None else chosen) | newest.chosen
        self.chosen = chosen or {}
        self.in_scope = bool(self._scopes)
        self.charges = self._scopes[-1].charges if self._scopes else self._charges_since_install
        self.settings = None if chosen is None else Settings.of(chosen)
        for row in _ROWS:
            try:
                if not (self.settings and row.is_wanted(self.settings) and self._has_been_imported(row.waits_for)):
                    self._stop(row)
                elif row.name not in self._could_not_start:
                    guard = self.guards.get(row.name) or self._add_guard(row, row.create(self))
                    guard.settings = self.settings
                    guard.start(self.settings)
            except Exception as error:
                # If the guard could not even be made, a plain Guard holds its failure for `status()`.
                self._add_guard(row, self.guards.get(row.name) or Guard()).mark_failed(error)
                self._could_not_start.add(row.name)
                self._stop(row)
        journal.report_to(self.settings.report if self.settings else None)  # A guard that stops may still deliver.

    def _add_guard(self, row: Row[Guard], guard: Guard) -> Guard:
        guard.name = row.name
        self.guards[row.name] = guard
        return guard

    def _stop(self, row: Row[Guard]) -> None:
        guard = self.guards.get(row.name)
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

    def status(self) -> Status:
        with self._lock:
            caches = self.started(guards.caches) or guards.caches.create(self)
            groups = {group: self._state_of_group(group, self.settings) if self.settings else "off" for group in GROUPS}
            return Status({row.name: self._status_of(row) for row in _ROWS}, caches.statuses(), groups)

    def _state_of_group(self, group: str, settings: Settings) -> str:
        checks = guards.cupy_indexing if group == "cupy" else guards.checks
        if group in (*settings.checks, *settings.checked) and checks.name not in self._could_not_start:
            return "checked"
        if group in settings.watched and guards.watch.name not in self._could_not_start:
            return "watched"
        waits_for_training = group == "indexing" and settings.watches_indexing_in_training
        if waits_for_training and guards.training_watch.name not in self._could_not_start:
            guard = self.started(guards.training_watch)
            return "watched" if guard and guard.has_seen_training else "waiting"
        return "off"

    def _status_of(self, row: Row[Guard]) -> GuardStatus:
        guard = self.guards.get(row.name)
        # `check_targets` may have met a bug while gpuguard was off.
        shared = self.existing(guards.shared_state)
        for candidate in (guard, shared and shared.kernel, shared and shared.reporter.guard):
            if candidate and candidate.name == row.name and candidate.failure:
                return GuardStatus("failed", candidate.failure)
        if self.settings is None:
            return GuardStatus("off", "GPUGUARD_DISABLE is set" if _settings.disabled() else "not installed")
        if not row.is_wanted(self.settings):
            return GuardStatus("off", row.why_off)
        return guard.status() if guard else GuardStatus("waiting", f"{row.waits_for} has not been imported")


session = Session()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=session.after_fork)
