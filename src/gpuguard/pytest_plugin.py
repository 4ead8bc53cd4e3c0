"""The pytest plugin: the fixture `gpuguard_checks`, the marker `gpuguard`, `--gpuguard` and its ini option.

Every pytest run in the environment loads it. So until it is asked it does nothing and imports no torch,
and it keeps to the old style of hook wrapper, which every pytest knows.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from . import guard
from ._session import session

__all__ = ["gpuguard_checks"]


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "guard the whole run with gpuguard: every check, in strict mode"
    parser.getgroup("gpuguard").addoption("--gpuguard", action="store_true", help=help)
    parser.addini("gpuguard", help, type="bool", default=False)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Open the whole run's scope. It cannot wait, because a conftest.py may import CuPy, which needs its cache."""
    _stop_rewriting_our_asserts(early_config)
    if early_config.known_args_namespace.gpuguard or early_config.getini("gpuguard"):
        scope = contextlib.ExitStack()
        early_config.add_cleanup(scope.close)
        try:
            scope.enter_context(guard())
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


def _stop_rewriting_our_asserts(config: pytest.Config) -> None:
    """pytest parses each module of a plugin's package as it is imported, and has no public way to decline that.

    Our polling thread imports the diagnosis at a first finding, and on Python 3.11 two threads that parse at once can
    fail with a SystemError.
    """
    marked: set[str] = getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", set())
    marked -= {name for name in marked if name.partition(".")[0] == "gpuguard"}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpuguard(**settings): guard this test, as gpuguard.guard(**settings) does")
    config.pluginmanager.register(_Blame(), "gpuguard-blame")


@pytest.fixture
def gpuguard_checks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Guard this test with every check, in strict mode. The gpuguard marker changes the settings."""
    settings: dict[str, Any] = {}
    # A test's own markers override its class's, and those override its module's.
    for marker in request.node.iter_markers("gpuguard"):
        if marker.args:
            raise ValueError("The gpuguard marker takes settings by name, as in gpuguard(mode='record').")
        settings = {**marker.kwargs, **settings}
    with guard(**settings):
        yield


def pytest_itemcollected(item: pytest.Item) -> None:
    """Give the fixture to each test that has the marker."""
    names = getattr(item, "fixturenames", None)
    # The list is replaced and not changed: parametrized tests share it, and the marker may be on only one of them.
    if names is not None and item.get_closest_marker("gpuguard") and "gpuguard_checks" not in names:
        item.fixturenames = ["gpuguard_checks", *names]  # type: ignore[attr-defined]


def _sticky_error() -> RuntimeError | None:
    """Return the error that has killed a CUDA context, if one has. It syncs, so that the right test is blamed."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not (hasattr(cuda, "is_initialized") and cuda.is_initialized()):
        return None
    from ._cuda import devices
    from ._explain.sticky import is_sticky_error

    try:
        devices.synchronize_used()
    except RuntimeError as error:
        if is_sticky_error(error):
            return error
    return None


def _needed_the_context(error: BaseException) -> bool:
    """Return whether a test's error is one that a dead CUDA context would give."""
    from ._explain import exceptions

    failure = exceptions.find_failure(error)
    return bool(failure and (failure.entry.asynchronous or failure.entry.fatal))


class _Blame:
    """Fails the test that kills the CUDA context, and skips those that fail only because of that."""

    def __init__(self) -> None:
        #: The test that killed the context, once one has.
        self._culprit: str | None = None
        self._latest_guarded: str | None = None
        #: The latest test that has run unguarded since the context was last seen alive.
        self._latest_unguarded: str | None = None
        self._must_fail_report = False

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_before_report(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """After each phase of a guarded test, find out whether the context is alive, and annotate any error."""
        if session.settings:
            self._latest_guarded = item.nodeid  # So its teardown counts as guarded, although its scope has closed.
        if self._latest_guarded != item.nodeid:
            if call.when == "call":
                self._latest_unguarded = item.nodeid
            return
        sticky_error = _sticky_error() if self._culprit is None else None
        if sticky_error:
            self._blame(item, call, sticky_error)
        elif call.excinfo:
            session.annotate(call.excinfo.value)
        self._latest_unguarded = None

    def _blame(self, item: pytest.Item, call: pytest.CallInfo[None], sticky_error: RuntimeError) -> None:
        if call.when == "setup" and self._latest_unguarded:
            self._culprit = f"{self._latest_unguarded}, or an unguarded test before it"
            blame = f"The CUDA context was probably killed earlier, by {self._culprit}."
        else:
            self._culprit = item.nodeid
            blame = "This test killed the CUDA context."
        self._must_fail_report = True
        if call.excinfo is None or not isinstance(call.excinfo.value, Exception):  # It passed, or skipped itself.
            exc_info: Any = (type(sticky_error), sticky_error, sticky_error.__traceback__)
            call.excinfo = pytest.ExceptionInfo.from_exc_info(exc_info)
        session.annotate(call.excinfo.value)
        call.excinfo.value.add_note(f"{blame} Later tests that need it are skipped.")

    @pytest.hookimpl(specname="pytest_runtest_makereport", hookwrapper=True, tryfirst=True)
    def pytest_after_report(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        """Change the outcome of the culprit and of its victims."""
        report = (yield).get_result()
        if self._must_fail_report:
            # It fails even if it was expected to. Otherwise the skips that follow would make the run look green.
            self._must_fail_report = False
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        elif self._culprit and report.failed and call.excinfo and _needed_the_context(call.excinfo.value):
            filename, line_index, _ = item.location
            reason = f"gpuguard: the CUDA context was killed by {self._culprit}"
            report.outcome = "skipped"
            report.longrepr = (filename, (line_index or 0) + 1, reason)
