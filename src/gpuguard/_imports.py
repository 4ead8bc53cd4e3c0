"""Waits for the program's own imports, since gpuguard imports no library that it guards.

wrapt has such hooks, but importing wrapt 2.5 takes longer than all the rest of `install()`.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: By the name of the module that they wait for.
_callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}


def _run_callbacks(name: str) -> None:
    module = sys.modules.get(name)
    if module is not None:  # After a failed import, they wait for the next attempt.
        for callback in _callbacks.pop(name, ()):
            callback(module)


class _LoaderProxy:
    """Takes the place of a module's loader, and gives that place back just before the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)  # A copy that is being made has no `_loader` yet.

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _run_callbacks(self._spec.name)


class _Finder:
    """Lets the other finders find an awaited module, and then wraps its loader."""

    @classmethod
    def find_spec(cls, name: str, *where: Any) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        others = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        specs = (finder.find_spec(name, *where) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _LoaderProxy(spec)  # type: ignore[assignment]
        return spec


def _call_back_when_initialised(name: str, spec: Any) -> None:
    """Watch an import that has already begun. importlib clears the spec's `_initializing` when it has ended."""

    class WatchedSpec(type(spec)):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            if attribute == "_initializing" and not value:
                _run_callbacks(name)
            super().__setattr__(attribute, value)

    spec.__class__ = WatchedSpec


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back once a module has been imported whole, which may be at once. The callback must not raise."""
    _callbacks.setdefault(name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        _call_back_when_initialised(name, spec)
    # It is asked again, because another thread's import may have ended in the meantime.
    if not getattr(spec, "_initializing", False):
        _run_callbacks(name)


def torch_has_started_cuda() -> bool:
    """Return whether torch has initialised CUDA. It does not import torch."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
