"""The journal, which is the only way out for a finding.

It keeps a bounded list, drops repeats, and sends each finding to the report file, the logger and stderr. At exit it
prints a summary. It works without `install()`, and imports no torch.
"""

import atexit
import functools
import logging
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from .._explain.markers import PREFIX
from .._guard import log, warn
from .._patch import Patches
from .._stderr import harmlessly, write_to_stderr
from .finding import Finding, Outcome

if TYPE_CHECKING:
    from .report_file import ReportFile

#: So many of the first findings are kept, and as many of the latest.
KEPT_AT_EACH_END = 5_000
_MOST_KEYS = 200_000


class Findings(list[Finding]):
    """What `findings()` returns."""

    #: How many findings, between the first and the latest, the list has had no room for.
    dropped = 0


class Journal:
    def __init__(self) -> None:
        self._report_folder: str | None = None
        self._collectors: list[Callable[[], None]] = []
        self._exit_callbacks: list[Callable[[], None]] = []
        self._patches = Patches()
        self._has_exit_hook = False
        self.after_fork()

    def after_fork(self) -> None:
        """Start empty. The parent delivers its own findings, and has its own report file."""
        self._lock = threading.RLock()
        self._first: list[Finding] = []
        self._latest: deque[Finding] = deque(maxlen=KEPT_AT_EACH_END)
        self._counts: Counter[Outcome] = Counter()
        self._summarised = 0
        self._outcomes_by_key: dict[Hashable, Outcome] = {}
        self._series: Counter[Hashable] = Counter()
        self._report_files: dict[str, ReportFile] = {}

    # What detectors call

    def add(self, finding: Finding, *, key: Hashable = None, series: Hashable = None) -> bool:
        """Deliver a finding unless it is a repeat, and return whether it was delivered. The caller raises any error.

        Args:
            key: Findings with the same key are the same finding, such as one sample in two epochs.
            series: A name for findings that may go on for ever, such as one line's. See `count_in`.
        """
        with self._lock:
            if key is not None:
                if key in self._outcomes_by_key:
                    return False
                if len(self._outcomes_by_key) >= _MOST_KEYS:
                    del self._outcomes_by_key[next(iter(self._outcomes_by_key))]
                self._outcomes_by_key[key] = finding.outcome
            if series is not None:
                self._series[series] += 1
            self._counts[finding.outcome] += 1
            (self._first if len(self._first) < KEPT_AT_EACH_END else self._latest).append(finding)
            # The file comes first, so that a kill loses no finding that was printed.
            if self._report_folder is not None:
                from .report_file import ReportFile

                self._report_files.setdefault(self._report_folder, ReportFile(self._report_folder)).append(finding)
        # An error is shown by its traceback, so it is neither printed nor listed in the summary.
        is_printed = finding.outcome != "raised"
        self._hook_exit(os_exit_too=is_printed)
        _show(finding, is_printed)
        return True

    def has(self, key: Hashable) -> bool:
        """Return whether a finding with this key has been delivered, so that a repeat need not be diagnosed."""
        return key in self._outcomes_by_key

    def count_in(self, series: Hashable) -> int:
        """Return how many findings of a series have been delivered since the latest `install()`."""
        return self._series[series]

    def collect_with(self, collector: Callable[[], None]) -> None:
        """Call a function before the findings are listed or summarised. It adds those that wait, and never syncs."""
        if collector not in self._collectors:
            self._collectors.append(collector)
        self._hook_exit(os_exit_too=False)

    def at_exit(self, callback: Callable[[], None], *, os_exit_too: bool = False) -> None:
        """Call a function as the process ends, before the summary. It must contain its own errors.

        `os._exit` runs no atexit handler, and every child that multiprocessing forks ends with it.
        """
        if callback not in self._exit_callbacks:
            self._exit_callbacks.append(callback)
        self._hook_exit(os_exit_too)

    def cancel_at_exit(self, callback: Callable[[], None]) -> None:
        self._exit_callbacks = [other for other in self._exit_callbacks if other != callback]
        if not self._exit_callbacks and not self._owes_summary():
            self._patches.restore()

    # What the session and `findings()` call

    def report_to(self, folder: str | None) -> None:
        if folder != self._report_folder:
            self._collect()
            self._report_folder = folder

    def start_over(self) -> None:
        """Let what was reported be reported again, as a notebook needs. A bad sample stays one finding."""
        with self._lock:
            self._series.clear()
            seen = self._outcomes_by_key.items()
            self._outcomes_by_key = {key: outcome for key, outcome in seen if outcome in ("skipped", "tolerated")}

    def findings(self) -> Findings:
        self._collect()
        findings = self._kept()
        if findings.dropped:
            warn(f"gpuguard.findings() has dropped {findings.dropped:,} findings. install(report=FOLDER) keeps all.")
        return findings

    def _kept(self) -> Findings:
        with self._lock:
            findings = Findings(sorted([*self._first, *self._latest], key=lambda finding: finding.time))
            findings.dropped = self._counts.total() - len(findings)
        return findings

    def _collect(self) -> None:
        for collector in self._collectors.copy():
            collector()

    # The end of the process

    def _hook_exit(self, os_exit_too: bool) -> None:
        if not self._has_exit_hook:
            self._has_exit_hook = True
            atexit.register(self.finish)
        if os_exit_too:
            self._patches.wrap(os, "_exit", self._before_os_exit)

    def _before_os_exit(self, real_exit: Callable[..., Any], _: object, args: Any, kwargs: Any) -> None:
        try:
            self.finish()
        finally:
            real_exit(*args, **kwargs)

    def _owes_summary(self) -> bool:
        return self._counts.total() - self._counts["raised"] > self._summarised

    def finish(self) -> None:
        """Deliver what is still waiting, and print the summary."""
        for callback in self._exit_callbacks.copy():
            callback()
        self._collect()
        # This is not left to the excepthook, since `skip_bad` may raise with no `install()`.
        if hasattr(sys, "last_value") and "TORCHELASTIC_ERROR_FILE" in os.environ:
            from .torchrun import claim_root_cause

            claim_root_cause()
        if self._owes_summary():
            from .summary import summarise

            counts: dict[Outcome, int] = {name: count for name, count in self._counts.items() if name != "raised"}
            self._summarised = sum(counts.values())
            write_to_stderr(summarise(self._kept(), counts, self._report_folder))


def _show(finding: Finding, is_printed: bool) -> None:
    """Log a finding, and print it unless a handler of the program's has just written it to stderr."""
    text = PREFIX + finding.message
    level = logging.WARNING if is_printed else logging.ERROR
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = log
    while logger:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    is_on_stderr = False
    # With no handler, logging would print the record itself, and an error would be shown twice.
    if handlers and log.isEnabledFor(level):
        location = (finding.filename or "", finding.lineno or 0)
        record = log.makeRecord(log.name, level, *location, text, (), None, extra={"finding": finding})
        harmlessly(functools.partial(log.handle, record))
        was_formatted = hasattr(record, "message")  # It is not if a filter has dropped it.
        is_on_stderr = was_formatted and any(_writes_to_stderr(handler, record) for handler in handlers)
    if is_printed and not is_on_stderr:
        write_to_stderr(text)


def _writes_to_stderr(handler: logging.Handler, record: logging.LogRecord) -> bool:
    # rich's handler has a console in place of a stream.
    stream = getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None)
    return stream in (sys.stderr, sys.__stderr__) and record.levelno >= handler.level


journal = Journal()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=journal.after_fork)
