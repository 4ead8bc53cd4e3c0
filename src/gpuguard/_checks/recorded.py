"""Findings that a GPU reported late: in record mode, or from a CUDA graph's replay.

They lie in host memory, so reading them makes no CUDA call and works after the context has died.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

_POLL_SECONDS = 0.02

#: Gives a finding's text once there is one.
Source = Callable[[], str | None]

_sources: list[Source] = []
_found: dict[Source, str] = {}
_lock = threading.RLock()
watcher: threading.Thread | None = None


def watch(source: Source) -> None:
    """Print the source's finding when it comes: NCCL's watchdog aborts past every hook."""
    global watcher
    with _lock:
        _sources.append(source)
        if watcher is None:
            watcher = threading.Thread(target=_keep_polling, name="gpuguard-watcher", daemon=True)
            atexit.register(poll)
            watcher.start()


def poll() -> list[str]:
    """The findings so far, oldest first. Each is printed once."""
    with _lock:
        for source in _sources:
            if source not in _found and (text := source()):
                _found[source] = text
                with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is gone
                    sys.stderr.write(text + "\n")
                    sys.stderr.flush()
        return list(_found.values())


def paused() -> contextlib.AbstractContextManager[object]:
    """Nothing is read or printed while this is held."""
    return _lock


def _keep_polling() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        poll()


def _forget() -> None:
    """A forked child does not inherit the memory that the sources read."""
    global _lock, watcher
    _lock, watcher = threading.RLock(), None
    _sources.clear()
    _found.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
