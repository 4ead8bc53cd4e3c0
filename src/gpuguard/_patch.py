"""Replaces attributes of other libraries, and puts the originals back."""

from collections.abc import Callable
from typing import Any, NamedTuple

#: It takes the original, the object on which a method was called or else None, and the call's arguments.
Wrapper = Callable[[Any, Any, Any, Any], Any]

_INHERITED = object()


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    replacement: Any

    def is_on_top(self) -> bool:
        """Return False if another library has replaced the attribute since."""
        return vars(self.owner).get(self.name) is self.replacement


class Patches:
    """The attributes that one guard has replaced."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def replace(self, owner: Any, name: str, wrap: Callable[[Any], Any], *, stay_on_top: bool = False) -> None:
        """Set an attribute of a module or a class to `wrap(original)`. A static method stays one.

        A second call for the same attribute does nothing. With `stay_on_top`, it patches again if another library
        has replaced our wrapper, since that library may never call it.
        """
        earlier = [patch for patch in self._patches if patch.owner is owner and patch.name == name]
        if any(patch.is_on_top() or not stay_on_top for patch in earlier):
            return
        original = vars(owner).get(name, _INHERITED)
        replacement = wrap(getattr(owner, name))
        if isinstance(original, staticmethod):
            replacement = staticmethod(replacement)
        setattr(owner, name, replacement)
        self._patches.append(_Patch(owner, name, original, replacement))

    def wrap(self, owner: Any, name: str, wrapper: Wrapper, *, stay_on_top: bool = False) -> None:
        """Route the calls of a function or a method through `wrapper(wrapped, instance, args, kwargs)`, with wrapt."""
        from ._wrappers import FunctionWrapper

        self.replace(owner, name, lambda original: FunctionWrapper(original, wrapper), stay_on_top=stay_on_top)

    def add(self, owner: type, name: str, value: object) -> None:
        """Give a class an attribute that it lacks. A second call for the same attribute does nothing."""
        if name not in vars(owner):
            setattr(owner, name, value)
            self._patches.append(_Patch(owner, name, _INHERITED, value))

    def restore(self) -> None:
        """Put the originals back.

        A wrapper that another library has wrapped in turn stays, because removing it would remove theirs too. So
        every wrapper must only pass its calls on while its guard is off.
        """
        for patch in reversed(self._patches.copy()):
            if not patch.is_on_top():
                continue
            if patch.original is _INHERITED:
                delattr(patch.owner, patch.name)
            else:
                setattr(patch.owner, patch.name, patch.original)
            self._patches = [other for other in self._patches if other is not patch]
