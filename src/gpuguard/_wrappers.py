"""wrapt's function wrapper, in a file of its own so that `import gpuguard` does not import wrapt."""

import pkgutil
from typing import Any, Self

import wrapt


class FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """It can be copied and pickled as the function that it stands for can, which wrapt's own refuses."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        function: Any = self.__wrapped__
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
