"""Picks out the file names among a sample's values. A sample's text is private, so in doubt a string is not one."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._text import is_url, without_secrets
from .introspect import attributes_of, is_a, is_exactly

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
_PROSE_WORD = re.compile(
    r"text|caption|sentence|prompt|question|answer|content|title|message|query|body|word|token", re.IGNORECASE
)
_MEDIA_WORD = re.compile(r"file|path|name|ur[li]|audio|wav|video|depth|source|key|(?<![a-z])id", re.IGNORECASE)
_LABEL_WORD = re.compile(r"label|mask|target|annot|seg|semantic|(?<![a-z])(gts?|anns?)(?![a-z])", re.IGNORECASE)
_INPUT_WORD = re.compile(r"image|img|input|frame|photo|rgb", re.IGNORECASE)

_MAX_NAME_LENGTH = 4096
_MAX_ITEMS = 8  # A longer list is data, such as the words of a text.
_MAX_FIELDS = 256
_MAX_DEPTH = 4


class ListedFile(NamedTuple):
    path: str
    #: The Python expression that gives the path, such as `dataset.samples[137][0]`.
    expression: str
    #: Whether the sample is known to come from this file.
    is_certain: bool


class Naming(NamedTuple):
    """What a value is called, which says whether a string may be taken for a file's name."""

    #: The innermost field or attribute that has a name.
    name: str = ""
    #: Whether that is a field of the sample. An attribute such as `items` or `data` says nothing.
    is_field: bool = False
    #: Whether the dataset's type is known to list its files there.
    holds_files: bool = False


def find_paths(value: Any, expression: str, naming: Naming, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, str]]:
    """Yield each path in a value or in its nested containers, with the expression that leads to it."""
    if issubclass(type(value), str):
        text = str.__str__(value)
        if text and (naming.holds_files or _is_file_name(text, naming)):
            yield text, expression
    elif is_exactly(value, "pathlib", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"):
        yield str(value), expression
    elif is_exactly(value, "tarfile", "TarInfo"):
        yield value.name, f"{expression}.name"
    elif depth > 0:
        for accessor, name, part in _parts(value):
            inner = Naming(name, is_field=True) if type(name) is str and not name.isdigit() else naming
            yield from find_paths(part, expression + accessor, inner, depth - 1)


def paths_in_row(row: Any, others: Iterable[Any], expression: str, naming: Naming) -> list[tuple[str, str]]:
    """Return what `find_paths` yields, without a string that is alone of its kind in its column.

    In a column of texts, one may look like a file's name. In a column of files, the `others` do too.
    """
    found = list(find_paths(row, expression, naming))
    others = list(others) if found and not naming.holds_files else []
    columns = {column for other in others for _, column in find_paths(other, expression, naming)}
    return [(path, column) for path, column in found if not others or column in columns or os.path.exists(path)]


def _parts(value: Any) -> list[tuple[str, object, Any]]:
    """Return the parts of a small container, each after its accessor and its key. No subclass's method is called."""
    if issubclass(type(value), dict) and dict.__len__(value) <= _MAX_FIELDS:
        return [(f"[{key!r}]", key, part) for key, part in dict.items(value) if type(key) in (str, int)]
    sequence_type: Any = next((base for base in (list, tuple) if issubclass(type(value), base)), None)
    if sequence_type is not None and sequence_type.__len__(value) <= _MAX_ITEMS:
        return [(f"[{position}]", position, part) for position, part in enumerate(sequence_type.__iter__(value))]
    # An array of numbers is not read, since its memory may be gone.
    if is_a(value, "numpy", "void") or is_exactly(value, "numpy", "ndarray"):
        return _parts(value.tolist()) if value.size <= _MAX_ITEMS and value.dtype.kind in "OUV" else []
    attributes = attributes_of(value)
    return [(f".{name}", name, attributes.get(name)) for name in attributes.get("__dataclass_fields__", ())]


def _is_file_name(text: str, naming: Naming) -> bool:
    """Tell a file's name from a title or a sentence, which may also hold a slash, or end in a dot and a word."""
    name = naming.name
    is_called_file = _FILE_WORD.search(name)
    if len(text) > _MAX_NAME_LENGTH or (_PROSE_WORD.search(name) and not is_called_file):
        return False
    text = without_secrets(text) if is_url(text) else text
    has_extension = _ANY_EXTENSION.search(text)
    if len(_COPY_NUMBER.sub("", text).split()) == 1:
        may_be_media = not naming.is_field or any(word.search(name) for word in (_MEDIA_WORD, _LABEL_WORD, _INPUT_WORD))
        if (may_be_media and _MEDIA_EXTENSION.search(text)) or (has_extension and is_called_file):
            return True
        # Labels are often kept in text files, as in "labels/0137.txt".
        if has_extension and may_be_media and _LABEL_WORD.search(os.path.dirname(text)):
            return True
    # Of any other string, only the disk can tell.
    return bool(has_extension or _SEPARATOR.search(text.strip("/\\"))) and os.path.exists(text)


def likeliest_to_hold_label(files: list[ListedFile]) -> list[ListedFile]:
    """Return the files that are listed as labels, if any are, without those that are plainly the model's input."""

    def is_input(file: ListedFile) -> bool:
        words = " ".join([file.expression, *_SEPARATOR.split(file.path)[-2:]])
        return bool(_INPUT_WORD.search(words)) and not _LABEL_WORD.search(words)

    files = [file for file in files if _LABEL_WORD.search(file.expression)] or files
    return [file for file in files if not is_input(file)] or files
