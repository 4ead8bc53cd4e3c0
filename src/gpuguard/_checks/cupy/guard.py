"""The guard that patches the methods and functions through which CuPy takes integer arrays as indices."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import cupy

from ..._cuda.driver import DriverError
from ..._findings import outcomes
from ..._findings.out_of_range import CallInfo, OutOfRangeFinding
from ..._guard import Guard, GuardStatus, hide_own_frames
from ..._patch import Patches
from ..._settings import Settings
from ..._torch import frames
from .. import stats
from ..device_array import DeviceArray, are_surely_clean
from ..shared import SharedState
from . import indices
from .indices import BASIC_TYPES, IndexArray

Finder = Callable[..., list[IndexArray]]

#: The owner and the name of each function, its name in a message, and what finds the indices among its arguments.
_WRAPPED: tuple[tuple[Any, str, str, Finder], ...] = (
    (cupy.ndarray, "take", "take", indices.of_take),
    (cupy.ndarray, "put", "put", indices.of_put),
    (cupy.ndarray, "_scatter_op", "ufunc.at", indices.of_subscript),
    (cupy, "take_along_axis", "take_along_axis", indices.of_take_along_axis),
    (cupy, "put_along_axis", "put_along_axis", indices.of_put_along_axis),
)
#: CuPy's own code may rely on wrapping.
_CUPYS_PACKAGES = ("cupy", "cupyx", "cupy_backends")
#: These functions of CuPy's only hand the user's indices to a method. Checking there also covers a function that the
#: program imported by name before the guard started.
_FORWARDERS = ("take", "put", "take_along_axis", "put_along_axis", "scatter_add", "scatter_max", "scatter_min")


class CupyIndexingGuard(Guard):
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._patches = Patches()

    def start(self, settings: Settings) -> None:
        if cupy.cuda.runtime.is_hip:
            raise RuntimeError("this CuPy is built for ROCm, and the check needs NVIDIA's driver")
        for name, op in (("__getitem__", "x[index]"), ("__setitem__", "x[index] = value")):
            self._patches.replace(cupy.ndarray, name, functools.partial(self._checked_subscript, op))
        for owner, name, op, find in _WRAPPED:
            if hasattr(owner, name):  # CuPy 13.0 has no put_along_axis.
                self._patches.wrap(owner, name, functools.partial(self._checked_call, op, find))
        _set_default_mode(indices.DefaultMode)

    def stop(self) -> None:
        self._patches.restore()
        _set_default_mode(str)

    def status(self) -> GuardStatus:
        return GuardStatus("active", "an index array that is out of range raises")

    def _checked_subscript(self, op: str, original: Callable[..., Any]) -> Callable[..., Any]:
        """This runs for every slice, whose time wrapt's wrapper would nearly double. So it is a plain function."""

        @functools.wraps(original)
        def subscript(array: Any, key: Any, /, *value: Any) -> Any:
            try:
                kind = type(key)
                if kind not in BASIC_TYPES and not (kind is tuple and BASIC_TYPES.issuperset(map(type, key))):
                    self._check(op, indices.of_subscript, (array, key), {})
                return original(array, key, *value)
            except Exception as error:
                hide_own_frames(error)
                raise

        return subscript

    def _checked_call(self, op: str, find: Finder, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        try:
            self._check(op, find, args if instance is None else (instance, *args), kwargs)
            return wrapped(*args, **kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise

    def _check(self, op: str, find: Finder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise if the call that a wrapper was given has an index that is out of range."""
        settings = self.settings
        op, caller = _users_call(op, sys._getframe(1))
        if settings is None or caller is None:  # A wrapper outlives the guard if another library has wrapped it.
            return
        array = args[0] if args else kwargs.get("a", kwargs.get("arr"))
        if not isinstance(array, cupy.ndarray):
            return
        finding = None
        with self.contain_internal_errors():
            try:
                found = find(*args, **kwargs)
                kernel = self._shared.kernel if settings.kernel == "fused" else None
                if not are_surely_clean([index.range() for index in found if not index.is_mask], kernel):
                    finding = _find_bad_index(
                        CallInfo(op, frames.line_of(caller), frames.caller_of(caller)), array, found
                    )
            except DriverError as error:
                if not error.is_sticky:  # Otherwise the program had already lost its context, which CuPy will say.
                    raise
        if finding:
            reporter = self._shared.reporter
            # It is an IndexError too, as NumPy's is.
            raise reporter.error(reporter.diagnose(finding), outcomes.NOT_RUN_ON_GPU, index_error=True)


def _find_bad_index(call: CallInfo, array: Any, found: list[IndexArray]) -> OutOfRangeFinding | None:
    """Copy the indices to the host, and return the first bad value. During a graph capture, use only those there."""
    on_host = []
    for index in found:
        if not isinstance(index.values, DeviceArray):
            on_host.append(index)
        elif not index.values.is_being_captured():
            on_host.append(index._replace(values=index.values.to_numpy()))
    shapes = [(int(index.values.sum()),) if index.is_mask else index.values.shape for index in on_host]
    for index in on_host:
        # NumPy takes an array of no dimensions for a plain integer, which it always checks.
        is_used = not index.is_mask and (not index.values.ndim or indices.select_something(shapes))
        if is_used and (finding := stats.examine(index.range(), call)):
            tensors = f"array {array.dtype} {list(array.shape)}, index {index.values.dtype} {list(finding.shape)}"
            return finding._replace(tensors=f"{tensors}, cuda:{array.data.device_id}", axis=index.axis)
    return None


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _users_call(op: str, wrapper: FrameType) -> tuple[str, FrameType | None]:
    """Return the name of what was called, and the frame that called it, or None if that is CuPy's own code."""
    caller = wrapper.f_back
    while caller and _package_of(caller) == "wrapt":  # Without its C extension, wrapt has frames.
        caller = caller.f_back
    if caller and caller.f_code.co_name in _FORWARDERS and _package_of(caller) in _CUPYS_PACKAGES:
        return _users_call(caller.f_code.co_name, caller)
    # CuPy's compiled code has no frames. When its `x[index]` calls `take`, the caller seems to be our own wrapper.
    is_own = caller is None or caller.f_globals is globals() or _package_of(caller) in _CUPYS_PACKAGES
    return op, None if is_own else caller


def _set_default_mode(kind: type[str]) -> None:
    """Give the default mode of `cupy.put` this type. Its value stays "wrap"."""
    if getattr(cupy.put, "__defaults__", None) == ("wrap",):
        cupy.put.__defaults__ = (kind("wrap"),)
