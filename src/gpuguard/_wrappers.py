"""wrapt's function wrapper, in a file of its own so that `import gpuguard` does not import wrapt."""

import copy
import pkgutil
from types import FunctionType
from typing import Any

import wrapt


def _copy(wrapper: Any, memo: dict[int, object] | None = None) -> Any:
    is_bound = wrapper._self_instance is not None
    return copy.deepcopy(wrapper.__wrapped__, memo) if is_bound and memo is not None else wrapper


def _reduce(wrapper: Any, protocol: int) -> Any:
    function = wrapper.__wrapped__
    if isinstance(function, FunctionType) or isinstance(reduced := function.__reduce_ex__(protocol), str):
        # pickle would look the function up by its name, find the wrapper there, and refuse.
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
    return reduced


class _BoundFunctionWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    __copy__ = __deepcopy__ = _copy
    __reduce_ex__ = _reduce  # type: ignore[assignment]


class FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """It can be copied and pickled as the function or the method that it stands for can, which wrapt's own refuses."""

    __bound_function_wrapper__ = _BoundFunctionWrapper
    __copy__ = __deepcopy__ = _copy
    __reduce_ex__ = _reduce  # type: ignore[assignment]
