"""The pytest plugin: the fixture `gpuguard_checks`, the marker `gpuguard`, `--gpuguard` and its ini option.

Every pytest run in the environment loads it. So until it is asked it does nothing and imports no torch,
and it keeps to the old style of hook wrapper, which every pytest knows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from . import explain, guard
from ._imports import torch_has_started_cuda
from ._session import session

__all__ = ["gpuguard_checks"]


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "guard the whole run with gpuguard: every check, in strict mode"
    parser.getgroup("gpuguard").addoption("--gpuguard", action="store_true", help=help)
    parser.addini("gpuguard", help, type="bool", default=False)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, because a conftest.py may import CuPy, which needs its cache at once."""
    if early_config.known_args_namespace.gpuguard or early_config.getini("gpuguard"):
        scope = contextlib.ExitStack()
        early_config.add_cleanup(scope.close)
        try:
            scope.enter_context(guard())
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpuguard(**settings): guard this test, as gpuguard.guard(**settings) does")
    config.pluginmanager.register(_Blame(), "gpuguard-blame")


def _scope_of(item: pytest.Item) -> guard:
    """A test's markers beat its class's, and those its module's."""
    settings: dict[str, Any] = {}
    for marker in item.iter_markers("gpuguard"):
        if marker.args:
            raise ValueError("The gpuguard marker takes settings by name, as in gpuguard(mode='record').")
        settings = {**marker.kwargs, **settings}
    return guard(**settings)


@pytest.fixture
def gpuguard_checks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Guard this test with every check, in strict mode. The gpuguard marker changes the settings."""
    with _scope_of(request.node):
        yield


def pytest_itemcollected(item: pytest.Item) -> None:
    names = getattr(item, "fixturenames", None)
    # Parametrized tests share one list, and the marker may be on one parameter alone.
    if names is not None and item.get_closest_marker("gpuguard") and "gpuguard_checks" not in names:
        item.fixturenames = ["gpuguard_checks", *names]  # type: ignore[attr-defined]


def _fault() -> BaseException | None:
    """The error that has killed a CUDA context, if one has. It waits, so that the right test is blamed."""
    if not torch_has_started_cuda():
        return None
    from ._cuda import devices

    try:
        devices.synchronize_used()
    except RuntimeError as error:
        return error if (found := explain(error)) and found.fatal else None
    return None


class _Blame:
    """Fails the test that kills the CUDA context, and skips those that fail only because of that."""

    def __init__(self) -> None:
        self.culprit: str | None = None
        self.unwatched: str | None = None  # the last test that ran unguarded since the last check
        self.watching: str | None = None
        self.just_found = False

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_before_report(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if session.settings:
            self.watching = item.nodeid
        if self.watching != item.nodeid:
            self.unwatched = item.nodeid if call.when == "call" else self.unwatched
            return
        if self.culprit is None and (fault := _fault()):
            self.culprit, self.just_found = item.nodeid, True
            blame = "This test killed the CUDA context."
            if call.when == "setup" and self.unwatched:
                self.culprit = f"{self.unwatched}, or an unguarded test before it"
                blame = f"The CUDA context was probably killed earlier, by {self.culprit}."
            if call.excinfo is None or not isinstance(call.excinfo.value, Exception):
                call.excinfo = pytest.ExceptionInfo.from_exc_info((type(fault), fault, fault.__traceback__))  # type: ignore[arg-type]
            session.annotate(call.excinfo.value)
            call.excinfo.value.add_note(f"{blame} Later tests that need it are skipped.")
        elif call.excinfo:
            session.annotate(call.excinfo.value)
        self.unwatched = None

    @pytest.hookimpl(specname="pytest_runtest_makereport", hookwrapper=True, tryfirst=True)
    def pytest_after_report(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self.just_found:  # even if it was expected to fail, or the skips would make the run look green
            self.just_found, report.outcome = False, "failed"
            vars(report).pop("wasxfail", None)
        elif self.culprit and report.failed and call.excinfo and _needed_the_context(call.excinfo.value):
            reason = f"gpuguard: the CUDA context was killed by {self.culprit}"
            report.outcome, report.longrepr = (
                "skipped",
                (item.location[0], (item.location[1] or 0) + 1, reason),
            )


def _needed_the_context(error: BaseException) -> bool:
    from ._explain import exceptions as errors

    match = errors.match(error)
    return bool(match and (match.entry.late or match.entry.fatal))
