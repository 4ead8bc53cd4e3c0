"""Waits for the program's own imports, since gpuguard imports no library that it guards."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

import wrapt


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back once the module is whole: now, or at the end of its import. The callback must not raise."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if not isinstance(spec, ModuleSpec) or not getattr(spec, "_initializing", False):
        wrapt.register_post_import_hook(callback, name)
        return

    # wrapt would call back at once, with half a module. importlib ends an import by clearing this flag.
    once = [callback]

    def finish() -> None:
        try:
            waiting = once.pop()
        except IndexError:
            return
        wrapt.register_post_import_hook(waiting, name)  # if the import failed, this waits for the next

    class Finishing(type(spec)):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            if attribute == "_initializing" and not value:
                finish()
            super().__setattr__(attribute, value)

    spec.__class__ = Finishing
    if not vars(spec)["_initializing"]:  # another thread got there first
        finish()


def torch_has_started_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
