"""The settings: their defaults, their variables, and what counts as a valid value."""

import contextlib
import operator
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, SupportsIndex, TypedDict, TypeVar, get_args

Value = TypeVar("Value")
ModeName = Literal["strict", "record", "deferred"]

GROUPS = ("losses", "embeddings", "sampling", "gather", "indexing")
_CACHE_FILES = os.path.join(os.path.dirname(__file__), "_caches", "libraries")
CACHES = tuple(module.name for module in pkgutil.iter_modules([_CACHE_FILES]))

_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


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


def _count(value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    with contextlib.suppress(TypeError):
        if isinstance(value, SupportsIndex) and not isinstance(value, bool) and operator.index(value) >= 0:
            return operator.index(value)
    raise _Invalid("a whole number, 0 or more")


def _setting(default: Value, parse: Callable[[object], Value], help: str, metavar: str | None = None) -> Value:
    """`help` and `metavar` are for `gpuguard run`."""
    return field(default=default, metadata={"parse": parse, "help": help, "metavar": metavar})


def _names(default: tuple[str, ...], choices: tuple[str, ...], help: str) -> tuple[str, ...]:
    return _setting(default, _some_of(*choices), f"{help}: all, none, or some of {', '.join(choices)}", "NAMES")


@dataclass(frozen=True)
class Settings:
    """Each field is also an argument of `install`, a variable, and an option of `gpuguard run`."""

    checks: tuple[str, ...] = _names(("losses", "embeddings"), GROUPS, "what to check")
    watch: tuple[str, ...] = _names(("sampling", "gather"), GROUPS, "what else to check, at the least cost")
    mode: str = _setting("strict", _one_of(*get_args(ModeName)), ", ".join(get_args(ModeName)))
    tolerate: int = _setting(0, _count, "how many loss calls may have their bad targets ignored", "N")
    samples: bool = _setting(True, _switch, "trace a bad value to its sample in the dataset")
    compiled: bool = _setting(False, _switch, "also check inside torch.compile")
    kernel: str = _setting("fused", _one_of("fused", "torch"), "fused or torch")
    caches: tuple[str, ...] = _names(CACHES, CACHES, "the caches to repair")
    cache_dir: str | None = _setting(None, _folder, "first choice for a cache that has to move", "FOLDER")
    context: bool = _setting(True, _switch, "bind the CUDA context on autograd's thread")
    explain: bool = _setting(True, _switch, "add a note to CUDA errors")
    launch_blocking: bool = _setting(False, _switch, "set CUDA_LAUNCH_BLOCKING=1")

    @property
    def watched(self) -> tuple[str, ...]:
        """The groups that are watched, and not checked anyway."""
        checked = (*self.checks, "gather") if "indexing" in self.checks else self.checks
        return tuple(group for group in self.watch if group not in checked)

    @classmethod
    def of(cls, chosen: Mapping[str, Any]) -> Self:
        """From the settings that someone chose, in their normal form."""
        # Whoever names the checks has said what to check.
        settings = cls(**{"watch": (), **chosen} if "checks" in chosen else chosen)
        if settings.tolerate and settings.mode == "record":
            raise ValueError(
                f"gpuguard: tolerate={settings.tolerate} cannot work with mode='record', which replaces no "
                "value. Use mode='deferred', which does not wait either."
            )
        return settings


FIELDS = {each.name: each for each in fields(Settings)}


class Arguments(TypedDict, total=False):
    """The settings as users may spell them, for type checkers."""

    checks: str | Iterable[str]
    watch: str | Iterable[str]
    mode: ModeName
    tolerate: int
    samples: bool
    compiled: bool
    kernel: Literal["fused", "torch"]
    caches: bool | str | Iterable[str]
    cache_dir: str | os.PathLike[str] | None
    context: bool
    explain: bool
    launch_blocking: bool


def variable(name: str) -> str:
    return f"GPUGUARD_{name.upper()}"


def _parse(parser: Callable[[object], Any], spelling: str, value: object) -> Any:
    try:
        return parser(value)
    except _Invalid as valid:
        raise ValueError(f"gpuguard: {spelling}={value!r} is not valid. Use {valid}.") from None


def from_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """The given settings in their normal form. Text is read as it would be in a variable."""
    for name in arguments:
        if name not in FIELDS:
            raise ValueError(f"gpuguard has no setting {name!r}. The settings are {', '.join(FIELDS)}.")
    return {name: _parse(FIELDS[name].metadata["parse"], name, value) for name, value in arguments.items()}


def from_variables(names: Iterable[str] = FIELDS) -> dict[str, Any]:
    """Those of the named settings whose variables are set and not empty."""
    texts = {name: text for name in names if (text := os.environ.get(variable(name), "")).strip()}
    return {name: _parse(FIELDS[name].metadata["parse"], variable(name), text) for name, text in texts.items()}


def disabled() -> bool:
    name = variable("disable")
    return bool(_parse(_switch, name, os.environ.get(name, "").strip() or "0"))


def integer(name: str, value: object) -> int:
    """An argument of a public function that must fit torch's int64."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    if not -(2**63) <= (number := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, and {number} does not.")
    return number
