"""The settings: their defaults, their variables, and what counts as a valid value."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

CHECKS = ("losses", "embeddings", "sampling", "indexing")
CACHES = ("torch_kernels", "inductor", "triton", "torch_extensions", "cupy", "cuda_driver", "temp")

_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class Settings(NamedTuple):
    checks: tuple[str, ...] = ("losses", "embeddings")
    mode: str = "strict"
    compiled: bool = False
    kernel: str = "fused"
    caches: tuple[str, ...] = CACHES
    cache_dir: str | None = None
    context: bool = True
    explain: bool = True
    launch_blocking: bool = False


class Arguments(TypedDict, total=False):
    """The settings as users may spell them."""

    checks: str | Iterable[str]
    mode: Literal["strict", "record"]
    compiled: bool
    kernel: Literal["fused", "torch"]
    caches: bool | str | Iterable[str]
    cache_dir: str | os.PathLike[str] | None
    context: bool
    explain: bool
    launch_blocking: bool


class _Invalid(Exception):
    """Carries a description of the valid values."""


def _switch(value: object) -> bool:
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower())
    if not isinstance(value, int) or value not in (0, 1):
        raise _Invalid("True or False (1 or 0 in a variable)")
    return bool(value)


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise _Invalid(" or ".join(map(repr, choices)))
        return value.strip().lower()

    return parse


def _some_of(*choices: str) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        if isinstance(value, str):
            text = value.strip().lower()
            value = {**_WORDS, "none": False}.get(text, text.replace(",", " ").split())
        if isinstance(value, bool):
            return choices if value else ()
        names = list(value) if isinstance(value, Iterable) else [value]
        if not all(isinstance(name, str) and name in (*choices, "all") for name in names):
            raise _Invalid(f"'all', 'none', or some of {', '.join(map(repr, choices))}")
        return tuple(name for name in choices if name in names or "all" in names)

    return parse


def _folder(value: object) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise _Invalid("the path of a folder, or None")
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise _Invalid("a path without '~', since that home folder is unknown")
    return os.path.abspath(expanded)


_PARSERS: dict[str, Callable[[object], Any]] = {
    "checks": _some_of(*CHECKS),
    "mode": _one_of("strict", "record"),
    "compiled": _switch,
    "kernel": _one_of("fused", "torch"),
    "caches": _some_of(*CACHES),
    "cache_dir": _folder,
    "context": _switch,
    "explain": _switch,
    "launch_blocking": _switch,
}


def variable(name: str) -> str:
    return f"GPUGUARD_{name.upper()}"


def _parse(parser: Callable[[object], Any], label: str, value: object) -> Any:
    try:
        return parser(value)
    except _Invalid as valid:
        raise ValueError(f"gpuguard: {label}={value!r} is not valid. Use {valid}.") from None


def from_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """The given settings in their normal form. Text is read as it would be in a variable."""
    for name in arguments:
        if name not in _PARSERS:
            raise ValueError(f"gpuguard has no setting {name!r}. The settings are {', '.join(_PARSERS)}.")
    return {name: _parse(_PARSERS[name], name, value) for name, value in arguments.items()}


def from_variables(names: Iterable[str] = Settings._fields) -> dict[str, Any]:
    """Those of the named settings whose variables are set and not empty."""
    texts = {name: os.environ.get(variable(name), "") for name in names}
    return {name: _parse(_PARSERS[name], variable(name), text) for name, text in texts.items() if text.strip()}


def disabled() -> bool:
    name = variable("disable")
    return bool(_parse(_switch, name, os.environ.get(name, "").strip() or "0"))
