"""Picks out the file names among a sample's values. A sample's text is private, so in doubt a string is not one."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._text import is_url, without_secrets
from .introspect import is_exactly

_ANY_EXTENSION = re.compile(r"[\w)\]]\.[A-Za-z][A-Za-z0-9]{0,7}\Z")
# A text seldom ends in one of these, as it may in ".txt" or ".com".
_MEDIA_EXTENSION = re.compile(
    r"\.(png|jpe?g|tiff?|bmp|gif|webp|exr|p[bgp]m|np[yz]|pth?|h5|hdf5|mat|pkl|bin|wav|flac|ogg|mp[34]|avi|nii|gz|dcm"
    r"|ply|pcd|las|tar)\Z",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[/\\]")
_COPY_NUMBER = re.compile(r" \(?\d{1,6}\)?(?=\.\w+\Z)")  # As in "img (1).png".

# These match the names of attributes, fields and folders.
_FILE_WORD = re.compile(r"((?<!pro)file|path|fname)s?_?(name|list)?s?\Z", re.IGNORECASE)
_MEDIA_WORD = re.compile(r"(name|ur[li]|image|img|mask|audio|video)s?\Z", re.IGNORECASE)
_PROSE_WORD = re.compile(
    r"text|caption|sentence|prompt|question|answer|content|title|message|query|body|word|token", re.IGNORECASE
)
_LABEL_WORD = re.compile(r"label|mask|target|annot|seg|semantic|(?<![a-z])(gts?|anns?)(?![a-z])", re.IGNORECASE)

_MAX_NAME_LENGTH = 4096
_MAX_ITEMS = 8  # A longer list is data, such as the words of a text.
_MAX_FIELDS = 256
_MAX_DEPTH = 4


class Found(NamedTuple):
    text: str
    #: The Python expression that gives it, such as `dataset.samples[137][0]`.
    expression: str
    #: The innermost field or attribute that has a name.
    name: str = ""
    is_path_object: bool = False


def paths_in_row(row: Any, others: Iterable[Any], expression: str = "", name: str = "") -> Iterator[Found]:
    """Yield each path in a row. `name` is what the row's list is called, and `others` are its neighbours there.

    In a column of texts, one may look like a file's name. In a column of files, the others do too. A row that has no
    neighbours has only its fields' names to show for it, or the disk.
    """
    others = list(others)
    beside = [found for other in others for found in strings_in(other, expression, name) if _looks_like_file(found)]
    for found in strings_in(row, expression, name):
        column = {other.text for other in beside if other.expression == found.expression}
        if _FILE_WORD.search(found.name) or _MEDIA_WORD.search(found.name):
            is_in_column_of_files = bool(column) or not others
        else:
            is_in_column_of_files = bool(column - {found.text})
        if found.is_path_object or (is_in_column_of_files and _looks_like_file(found)) or _is_on_disk(found):
            yield found


def is_file_name(text: str, name: str) -> bool:
    return any(paths_in_row(text, (), name=name))


def strings_in(value: Any, expression: str, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[Found]:
    """Yield each string and each `pathlib` path in a value or in its small containers, unless it is called a text."""
    if issubclass(type(value), str):
        if 0 < str.__len__(value) <= _MAX_NAME_LENGTH and (_FILE_WORD.search(name) or not _PROSE_WORD.search(name)):
            yield Found(str.__str__(value), expression, name)
    elif is_exactly(value, "pathlib", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"):
        yield Found(str(value), expression, name, is_path_object=True)
    elif depth > 0:
        for accessor, key, part in _parts(value):
            inner_name = key if type(key) is str and not key.isdigit() else name
            yield from strings_in(part, expression + accessor, inner_name, depth - 1)


def _parts(value: Any) -> list[tuple[str, object, Any]]:
    """Return the parts of a small container, each after its accessor and its key. No subclass's method is called."""
    if issubclass(type(value), dict) and dict.__len__(value) <= _MAX_FIELDS:
        return [(f"[{key!r}]", key, part) for key, part in dict.items(value) if type(key) in (str, int)]
    sequence_type: Any = next((base for base in (list, tuple) if issubclass(type(value), base)), None)
    if sequence_type is not None and sequence_type.__len__(value) <= _MAX_ITEMS:
        return [(f"[{position}]", position, part) for position, part in enumerate(sequence_type.__iter__(value))]
    # An array of numbers is not read, since its memory may be gone.
    is_small_array = is_exactly(value, "numpy", "ndarray") and value.size <= _MAX_ITEMS and value.dtype.kind in "OU"
    return _parts(value.tolist()) if is_small_array else []


def _looks_like_file(found: Found) -> bool:
    """Return True for one word with an extension. A title or a sentence may also end in a dot and a word."""
    text = without_secrets(found.text) if is_url(found.text) else found.text
    extension = _ANY_EXTENSION if _FILE_WORD.search(found.name) else _MEDIA_EXTENSION
    # A URL that lacks its scheme still has its query, which may hold a signature and end in a file's name.
    return "?" not in text and bool(extension.search(text)) and len(_COPY_NUMBER.sub("", text).split()) == 1


def _is_on_disk(found: Found) -> bool:
    text = found.text
    return bool(_ANY_EXTENSION.search(text) or _SEPARATOR.search(text.strip("/\\"))) and os.path.exists(text)


def likeliest_to_hold_label(files: list[Found]) -> list[Found]:
    """Return the files that are listed as labels, or else those whose folder or name says so, or else all."""
    listed = [file for file in files if _LABEL_WORD.search(file.expression)]
    return listed or [file for file in files if _LABEL_WORD.search(" ".join(_SEPARATOR.split(file.text)[-2:]))] or files
