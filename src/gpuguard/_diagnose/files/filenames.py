"""Picks out the file names among the values that a dataset lists for a sample."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .introspect import attributes_of, is_a, is_exactly

_ANY_EXTENSION = re.compile(r"[\w)\]]\.[A-Za-z][A-Za-z0-9]{0,7}\Z")
_DATA_EXTENSION = re.compile(
    r"\.(png|jpe?g|tiff?|bmp|gif|webp|exr|p[bgp]m|np[yz]|pth?|h5|hdf5|mat|pkl|bin|json|xml|txt|csv|wav|flac|ogg"
    r"|mp[34]|avi|nii|gz|dcm|ply|pcd|las)\Z",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[/\\]")

# These match the names of attributes, fields and folders.
_FILE_WORD = re.compile(r"(?<!pro)file|path(?!olog)", re.IGNORECASE)
_PROSE_WORD = re.compile(r"text|caption|sentence|prompt|question|answer|content|title|message|query", re.IGNORECASE)
_LABEL_WORD = re.compile(r"label|mask|target|annot|seg|semantic|(?<![a-z])(gts?|anns?)(?![a-z])", re.IGNORECASE)
_INPUT_WORD = re.compile(r"image|img|input|frame|photo|rgb", re.IGNORECASE)

_MAX_NAME_LENGTH = 1024
_MAX_WORDS_IN_NAME = 8
_MAX_ITEMS = 8  # A longer list is data, such as the words of a text.
_MAX_FIELDS = 256
_MAX_DEPTH = 4


class ListedFile(NamedTuple):
    path: str
    #: The Python expression that gives the path, such as `dataset.samples[137][0]`.
    expression: str
    #: Whether the sample is known to come from this file.
    is_certain: bool


def find_paths(value: Any, expression: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, str]]:
    """Yield each path in a value or in its nested containers, with the expression that leads to it."""
    if issubclass(type(value), str):
        text = str.__str__(value)
        if _is_file_name(text, expression):
            yield text, expression
    elif is_exactly(value, "pathlib", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"):
        yield str(value), expression
    elif is_exactly(value, "tarfile", "TarInfo"):
        yield value.name, f"{expression}.name"
    elif depth > 0:
        for accessor, part in _parts(value):
            yield from find_paths(part, expression + accessor, depth - 1)


def _parts(value: Any) -> list[tuple[str, Any]]:
    """Return the parts of a small container, each with its accessor. A subclass's own methods are not called."""
    if issubclass(type(value), dict) and dict.__len__(value) <= _MAX_FIELDS:
        return [(f"[{key!r}]", part) for key, part in dict.items(value) if type(key) in (str, int)]
    sequence_type: Any = next((base for base in (list, tuple) if issubclass(type(value), base)), None)
    if sequence_type is not None and sequence_type.__len__(value) <= _MAX_ITEMS:
        return [(f"[{position}]", part) for position, part in enumerate(sequence_type.__iter__(value))]
    if is_a(value, "numpy", "void") or is_exactly(value, "numpy", "ndarray"):
        return _parts(value.tolist()) if value.size <= _MAX_ITEMS else []
    attributes = attributes_of(value)
    return [(f".{name}", attributes.get(name)) for name in attributes.get("__dataclass_fields__", ())]


def _is_file_name(text: str, expression: str) -> bool:
    """Tell a file's name from an address, a title or a sentence, which may also end in a dot and a word."""
    if len(text) > _MAX_NAME_LENGTH:
        return False
    has_extension = bool(_ANY_EXTENSION.search(text))
    has_folder = bool(_SEPARATOR.search(text))
    if _FILE_WORD.search(expression):
        return has_extension or has_folder
    words = len(text.split())
    is_prose = words > (1 if _PROSE_WORD.search(expression) else _MAX_WORDS_IN_NAME)
    if _DATA_EXTENSION.search(text) and not is_prose:
        return True
    return has_extension and ((words == 1 and has_folder) or os.path.exists(text))


def is_listed_as_label(file: ListedFile) -> bool:
    return bool(_LABEL_WORD.search(file.expression))


def likeliest_to_hold_label(files: list[ListedFile]) -> list[ListedFile]:
    """Return the files that are listed as labels, if any are, without those that are plainly the model's input."""

    def is_input(file: ListedFile) -> bool:
        words = " ".join([file.expression, *_SEPARATOR.split(file.path)[-2:]])
        return bool(_INPUT_WORD.search(words)) and not _LABEL_WORD.search(words)

    files = [file for file in files if is_listed_as_label(file)] or files
    return [file for file in files if not is_input(file)] or files
