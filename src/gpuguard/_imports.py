"""Waits for the program's own imports, since gpuguard imports no library that it guards.

wrapt has such hooks, but importing wrapt 2.5 takes longer than all the rest of `install()`.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def _finish(name: str) -> None:
    if (module := sys.modules.get(name)) is not None:  # after a failed import, they wait for the next
        for callback in _waiting.pop(name, ()):
            callback(module)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        loader: Any = self._loader
        self._spec.loader = module.__loader__ = loader
        loader.exec_module(module)
        _finish(self._spec.name)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, *where: Any) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :] if name in _waiting else ()
        specs = (finder.find_spec(name, *where) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back once the module is whole: now, or at the end of its import. The callback must not raise."""
    _waiting.setdefault(name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):  # it is too late for the finder. importlib clears this flag at the end

        class Finishing(type(spec)):  # type: ignore[misc]
            def __setattr__(self, attribute: str, value: object) -> None:
                if attribute == "_initializing" and not value:
                    _finish(name)
                super().__setattr__(attribute, value)

        spec.__class__ = Finishing
    if not getattr(spec, "_initializing", False):
        _finish(name)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route a function's calls through `wrapper(wrapped, instance, args, kwargs)`."""
    import wrapt

    wrapt.wrap_function_wrapper(owner, name, wrapper)


def torch_has_started_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
