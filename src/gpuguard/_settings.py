"""The settings: their defaults, their help, their variables, and what counts as a valid value.

Each is declared once, as a field of `Settings`. That makes it an argument of `install()` and `guard()`, a variable such
as GPUGUARD_MODE, and an option of `gpuguard run`. `Arguments` repeats the names for type checkers.
"""

import contextlib
import operator
import os
import pkgutil
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, Self, SupportsIndex, TypedDict, TypeVar, get_args

from ._text import printable

Value = TypeVar("Value")
ModeName = Literal["strict", "record", "deferred"]
NanAction = Literal["warn", "raise", "off"]

#: The groups of operators, each with its best-known members.
GROUP_CONTENTS = {
    "losses": "cross_entropy, nll_loss, binary_cross_entropy, ctc_loss, one_hot, ...",
    "embeddings": "embedding, embedding_bag",
    "sampling": "multinomial, bernoulli, poisson",
    "gather": "gather, scatter, scatter_add, scatter_reduce",
    "indexing": "x[index], index_select, index_add, take, ...",
    "cupy": "x[index], take, put and take_along_axis on CuPy's arrays",
}
GROUPS = tuple(GROUP_CONTENTS)
#: Only these can be watched, since CuPy has no assert for a recorded check to explain.
TORCH_GROUPS = tuple(group for group in GROUPS if group != "cupy")
# Each cache has a file there. Listing the folder imports none of them.
_CACHES_FOLDER = os.path.join(os.path.dirname(__file__), "_caches", "libraries")
CACHES = tuple(module.name for module in pkgutil.iter_modules([_CACHES_FOLDER]))

# The sections of install()'s docstring and of `gpuguard run --help`.
_WHAT_IS_CHECKED = "What is checked"
_ON_A_FINDING = "What happens on a finding"
_EXTRAS = "Extras that you can turn off"
_TROUBLESHOOTING = "Troubleshooting"

_BOOLEAN_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


# Each parser returns a value in its normal form, or raises ValueError with a description of the valid values.


def _boolean(value: object) -> bool:
    if isinstance(value, str):
        value = _BOOLEAN_WORDS.get(value.strip().lower())
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError("True or False (1 or 0 in a variable)")
    return bool(value)


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return value.strip().lower()

    return parse


def _some_of(*choices: str) -> Callable[[object], tuple[str, ...]]:
    """Return a parser for names, given in a list or in text with commas. True is all of them, and False none."""

    def parse(value: object) -> tuple[str, ...]:
        if isinstance(value, str):
            text = value.strip().lower()
            value = {**_BOOLEAN_WORDS, "none": False}.get(text, text.replace(",", " ").split())
        if isinstance(value, bool):
            return choices if value else ()
        names = list(value) if isinstance(value, Iterable) else [value]
        if not all(isinstance(name, str) and name in (*choices, "all") for name in names):
            raise ValueError(f"'all', 'none', or some of {', '.join(map(repr, choices))}")
        return tuple(name for name in choices if name in names or "all" in names)

    return parse


def _folder(value: object) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError("the path of a folder, or None")
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise ValueError("a path without '~', since that home folder is unknown")
    return os.path.abspath(expanded)


def _count(value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    with contextlib.suppress(TypeError):  # A float tensor has __index__ too, and raises there.
        if isinstance(value, SupportsIndex) and not isinstance(value, bool) and operator.index(value) >= 0:
            return operator.index(value)
    raise ValueError("a whole number, 0 or more")


def _setting(
    section: str, default: Value, parse: Callable[[object], Value], help: str, metavar: str | None = None
) -> Value:
    """Declare a field of `Settings`. `metavar` stands for its value in `gpuguard run --help`."""
    return field(default=default, metadata={"section": section, "parse": parse, "help": help, "metavar": metavar})


def _with_implied_groups(groups: tuple[str, ...]) -> tuple[str, ...]:
    """Add "gather" to "indexing", of which it is the part that is cheap enough to watch by default."""
    return tuple(group for group in TORCH_GROUPS if group in groups or (group == "gather" and "indexing" in groups))


@dataclass(frozen=True)
class Settings:
    """One choice of all settings, each in its normal form."""

    checks: tuple[str, ...] = _setting(
        _WHAT_IS_CHECKED,
        ("losses", "embeddings"),
        _some_of(*GROUPS),
        f'The groups of operators to check: "all", "none", or some of {", ".join(GROUPS)}. By default, losses and '
        "embeddings.",
        "GROUPS",
    )
    watch: tuple[str, ...] = _setting(
        _WHAT_IS_CHECKED,
        ("sampling", "gather"),
        _some_of(*TORCH_GROUPS),
        "Further groups to check at the least cost: only on the GPU, strictly at a line's first calls, and as in "
        "record mode after that. By default sampling and gather, and indexing once the program trains. If checks is "
        "given, the default is none.",
        "GROUPS",
    )
    compiled: bool = _setting(
        _WHAT_IS_CHECKED,
        False,
        _boolean,
        "Check inside torch.compile too. This changes fusion, so it is off by default.",
    )

    mode: str = _setting(
        _ON_A_FINDING,
        "strict",
        _one_of(*get_args(ModeName)),
        '"strict", the default, syncs with the GPU and raises at the call. "deferred" raises from backward(). "record" '
        "never syncs, and names the value after torch's assert has ended the CUDA context.",
    )
    tolerate: int = _setting(
        _ON_A_FINDING,
        0,
        _count,
        "How many samples may have their bad targets ignored, and reported, before one raises. Where the sample is "
        "not known, each call of the loss counts.",
        "N",
    )
    nan: str = _setting(
        _ON_A_FINDING,
        "warn",
        _one_of(*get_args(NanAction)),
        'What to do about a loss that is NaN or infinite. "warn", the default, prints where it began. "raise" always '
        'syncs with the GPU, and raises NonFiniteError from backward(). "off" does not look.',
    )

    report: str | None = _setting(
        _ON_A_FINDING,
        None,
        _folder,
        "A folder in which each process appends its findings to a file, for `gpuguard report` to merge.",
        "FOLDER",
    )
    samples: bool = _setting(
        _EXTRAS, True, _boolean, "Record what DataLoaders deliver, to name the sample behind a finding."
    )
    explain: bool = _setting(_EXTRAS, True, _boolean, "Add a note to the CUDA errors that get through.")
    context: bool = _setting(_EXTRAS, True, _boolean, "Bind the CUDA context on autograd's thread.")
    caches: tuple[str, ...] = _setting(
        _EXTRAS,
        CACHES,
        _some_of(*CACHES),
        f'The JIT caches to repair if they cannot work: "all", the default, "none", or some of {", ".join(CACHES)}.',
        "NAMES",
    )
    cache_dir: str | None = _setting(
        _EXTRAS, None, _folder, "The first choice of folder for a cache that has to move.", "FOLDER"
    )

    kernel: str = _setting(
        _TROUBLESHOOTING,
        "fused",
        _one_of("fused", "torch"),
        '"fused", the default, or "torch" to check with plain torch operators, which always syncs.',
    )
    launch_blocking: bool = _setting(
        _TROUBLESHOOTING, False, _boolean, "Set CUDA_LAUNCH_BLOCKING=1, so that a CUDA error comes from its own line."
    )

    #: Whether `x[index]` is watched once the program trains. It is no setting: giving `checks` or `watch` opts out.
    watches_indexing_in_training: bool = True

    @property
    def checked(self) -> tuple[str, ...]:
        """The groups of torch's operators that are checked."""
        return _with_implied_groups(self.checks)

    @property
    def watched(self) -> tuple[str, ...]:
        """The groups that are watched, and not checked anyway."""
        checked = self.checked
        return tuple(group for group in _with_implied_groups(self.watch) if group not in checked)

    @classmethod
    def of(cls, chosen: Mapping[str, Any]) -> Self:
        """Return the chosen settings, with defaults for the rest. Raise ValueError if they contradict each other."""
        if "checks" in chosen:  # Whoever names the checks has said what to check, so no more is watched by default.
            chosen = {"watch": (), **chosen}
        settings = cls(**chosen, watches_indexing_in_training="watch" not in chosen)
        if settings.tolerate and settings.mode == "record":
            raise ValueError(
                f"gpuguard: tolerate={settings.tolerate} cannot work with mode='record', which replaces no "
                "value. Use mode='deferred', which does not sync at the call either."
            )
        return settings


class Arguments(TypedDict, total=False):
    """The settings as users may spell them, for type checkers."""

    checks: str | Iterable[str]
    watch: str | Iterable[str]
    compiled: bool
    mode: ModeName
    tolerate: int
    nan: NanAction
    report: str | os.PathLike[str] | None
    samples: bool
    explain: bool
    context: bool
    caches: bool | str | Iterable[str]
    cache_dir: str | os.PathLike[str] | None
    kernel: Literal["fused", "torch"]
    launch_blocking: bool


FIELDS = {setting.name: setting for setting in fields(Settings) if setting.metadata}


def sections() -> dict[str, list[Field[Any]]]:
    """Return the settings by the title of their section, in the order in which they are declared."""
    by_title: dict[str, list[Field[Any]]] = {}
    for setting in FIELDS.values():
        by_title.setdefault(setting.metadata["section"], []).append(setting)
    return by_title


def documentation() -> str:
    """Return the help of all settings, laid out for a docstring."""
    paragraphs = []
    for title, settings in sections().items():
        entries = [f"{setting.name}: {setting.metadata['help']}" for setting in settings]
        lines = [textwrap.fill(entry, 110, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries]
        paragraphs.append("\n".join([f"{title}:", *lines]))
    return "\n\n".join(paragraphs)


def variable(name: str) -> str:
    """Return the name of a setting's environment variable."""
    return f"GPUGUARD_{name.upper()}"


def _parse(parser: Callable[[object], Any], spelling: str, value: object) -> Any:
    try:
        return parser(value)
    except ValueError as valid:
        raise ValueError(f"gpuguard: {spelling}={printable(repr(value))} is not valid. Use {valid}.") from None


def from_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Return the given settings in their normal form. Text is read as it would be in a variable."""
    for name in arguments:
        if name not in FIELDS:
            raise ValueError(f"gpuguard has no setting {printable(repr(name))}. The settings are {', '.join(FIELDS)}.")
    return {name: _parse(FIELDS[name].metadata["parse"], name, value) for name, value in arguments.items()}


def from_variables(names: Iterable[str] = FIELDS) -> dict[str, Any]:
    """Return those of the named settings whose variables are set and not blank, in their normal form."""
    chosen = {}
    for name in names:
        text = os.environ.get(variable(name), "")
        if text.strip():
            chosen[name] = _parse(FIELDS[name].metadata["parse"], variable(name), text)
    return chosen


def disabled() -> bool:
    """Return whether GPUGUARD_DISABLE is set, which overrides every setting."""
    name = variable("disable")
    return bool(_parse(_boolean, name, os.environ.get(name, "").strip() or "0"))


def integer(name: str, value: object) -> int:
    """Return a public function's argument as an int that fits torch's int64, or raise an error that names it."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {printable(type(value).__name__)}.")
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, and {number} does not.")
    return number
