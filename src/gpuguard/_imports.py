"""Waits for the program's own imports, since gpuguard imports no library that it guards."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back once a module has been imported whole, which may be at once. The callback must not raise."""
    import wrapt

    waiting = [callback]

    def register() -> None:
        if waiting:
            wrapt.register_post_import_hook(waiting.pop(), name)

    # wrapt would call back at once for a module whose import is still under way.
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        _call_when_initialised(spec, register)
    # It is asked again, because another thread's import may have ended in the meantime.
    if not getattr(spec, "_initializing", False):
        register()


def _call_when_initialised(spec: Any, callback: Callable[[], None]) -> None:
    """importlib clears the spec's `_initializing` when the import has ended."""

    class WatchedSpec(type(spec)):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing" and not value:
                callback()

    spec.__class__ = WatchedSpec
