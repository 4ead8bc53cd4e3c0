"""Words the exception of a failed read without the sample's text, which is private.

`float(text)` and `vocabulary[word]` quote what they were given, and a dataset's own message may hold a whole row.
"""

import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from .._diagnose.files.filenames import is_file_name
from .._text import is_url, without_secrets

_HIDDEN = "..."
# `int` cuts a long text short, and with it the closing quote.
_QUOTED = re.compile(r"""(?<!\w)(b?(['"]))((?:\\.|.)*?)(\2(?!\w)|\Z)""", re.DOTALL)
_SHAPE = re.compile(r"\[[\d, -]*\]")
_NAME_OF_A_MESSAGE = re.compile(r"msg|message|err|reason")
_PLACEHOLDER = re.compile(r"%\w|\{.*?\}")
_WORD = re.compile(r"[^\W\d]+")
_QUOTING_PACKAGES = {*sys.stdlib_module_names, "gpuguard"}
#: A message that shows a type, a dtype or a shape has these.
_WORDS_OF_TYPES = {*"class object at torch Size float int uint bool None nan inf".split()}
_MOST_EARLIER_ERRORS = 3
_SHORTEST_TEXT = 16
_MOST_FIELDS = 256


def describe_error(error: BaseException, depth: int = _MOST_EARLIER_ERRORS) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    text = _public_text(error, frames)
    parts = [part for part in _literals_of_raiser(frames) if part in str(error)]
    if any(" " in part and _WORD.search(part) for part in parts):
        # The code that raised has spelt out a part of the message, so any other word may come from the sample.
        # It may also repeat the error that was being handled, or one that a loop of retries has kept.
        held = [each for each in (error.__context__, *frames[-1].f_locals.values()) if each is not error and depth]
        earlier = [describe_error(each, depth - 1) for each in held if isinstance(each, BaseException)]
        spelt = _WORDS_OF_TYPES.union(_WORD.findall(" ".join([*parts, *earlier])))

        def hide(match: re.Match[str]) -> str:
            is_missing_file = isinstance(error, FileNotFoundError) and re.search(r"[/\\]", match[0])
            is_public = match[1] or spelt.issuperset(_WORD.findall(match[0])) or _is_file(match[0].strip(".,:;()"))
            return match[0] if is_public or is_missing_file else _HIDDEN

        text = re.sub(r"\.{3}(?: \.{3})+", _HIDDEN, re.sub(rf"{_QUOTED.pattern}|\S+", hide, text))
    return f"{type(error).__name__}: {text}"


def _literals_of_raiser(frames: list[FrameType]) -> list[str]:
    """Return the texts in the code that raised. Python's own modules are left out, since they quote a sample."""
    if not frames or str(frames[-1].f_globals.get("__name__")).partition(".")[0] in _QUOTING_PACKAGES:
        return []
    return [part for each in frames[-1].f_code.co_consts if type(each) is str for part in _PLACEHOLDER.split(each)]


def _public_text(error: BaseException, frames: list[FrameType]) -> str:
    """Return the message without what it quotes, and without the texts that the failing code held."""
    # The names that the code itself spells out, such as that of a missing field, are no data.
    known = {word for frame in frames for word in frame.f_code.co_consts if type(word) is str and word.isidentifier()}
    known.update(str(getattr(error, name, None)) for name in ("filename", "filename2", "encoding"))
    quotes_types = isinstance(error, TypeError | AttributeError)

    def hide(match: re.Match[str]) -> str:
        opening, _, quoted, closing = match.groups()
        value = quoted.replace("\\\\", "\\")
        is_type = quotes_types and len(value.split()) == 1
        if is_type or value in known or _SHAPE.fullmatch(value) or _is_file(value):
            return match[0]
        return opening + _HIDDEN + closing

    text = str(error)
    for held in sorted(_held_texts(frames), key=len, reverse=True):
        if held in text and held not in known and not _is_file(held):
            text = text.replace(held, _HIDDEN)
    return _QUOTED.sub(hide, without_secrets(text))


def _is_file(text: str) -> bool:
    return (is_url(text) and len(text.split()) == 1) or is_file_name(text, "path")


def _held_texts(frames: list[FrameType]) -> Iterator[str]:
    """Yield the texts of several words that the failing code held in a variable, or in a field of one."""
    for frame in frames:
        for name, value in list(frame.f_locals.items()):
            if type(value) is dict and len(value) <= _MOST_FIELDS:
                parts = list(value.values())
            else:
                parts = [] if _NAME_OF_A_MESSAGE.search(name) else [value]
            yield from (part.strip() for part in parts if type(part) is str and _is_prose(part.strip()))


def _is_prose(text: str) -> bool:
    return len(text) >= _SHORTEST_TEXT and (" " in text or not text.isascii())
