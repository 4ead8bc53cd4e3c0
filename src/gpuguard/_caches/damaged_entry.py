"""Traces an error to the damaged cache entry behind it, and words the note that names the file.

A truncated entry gives an error such as a bare `JSONDecodeError`, which rarely names the file. A file is named only if
it has its cache's layout, fails its own test, and has the kind of damage that causes this error.
"""

import contextlib
import os
import re
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from .._text import printable
from . import damage, layouts, probe
from .cache import Cache
from .damage import Rule
from .repair import CachesGuard

# These bound the work that one error can cause.
_SEARCH_SECONDS = 1.0
_MOST_CHAINED_ERRORS = 8
_MOST_FRAMES = 3
_MOST_VALUES = 256
_MOST_MESSAGE_CHARACTERS = 100_000


class _Suspect(NamedTuple):
    """A cache file that would explain the error if it were damaged."""

    cache: Cache
    file: Path
    rule: Rule
    #: The error's message or frames hold this path. Otherwise a search of the cache found it.
    is_named_by_error: bool


def note(error: BaseException) -> str | None:
    """Return a note that names the damaged file behind this error and says how to remove it, or None."""
    caches = [cache for cache in CachesGuard().caches if not cache.shares_folder]
    deadline = time.monotonic() + _SEARCH_SECONDS
    errors = list(islice(_chain_of(error), _MOST_CHAINED_ERRORS))
    for chained_error in reversed(errors):
        for suspect in _suspects(chained_error, caches, deadline):
            if suspect.rule.finds_damage(suspect.file):
                return _format(suspect)
    return None


def _format(suspect: _Suspect) -> str:
    doubt = "" if suspect.is_named_by_error else ", perhaps the cause"
    return (
        f"gpuguard: a damaged entry in the {suspect.cache.name} cache{doubt}\n"
        f"  file     {printable(str(suspect.file))} is a {suspect.rule.kind.description}\n"
        f"  remove   {suspect.rule.removal_command(suspect.file) or damage.BY_HAND}\n"
        "The next run builds it again. `gpuguard doctor` looks for other damaged entries."
    )


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and its causes. A suppressed context counts too, because Inductor raises `from None`."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _suspects(error: BaseException, caches: list[Cache], deadline: float) -> Iterable[_Suspect]:
    """Return the files whose damage would give this error: those that it names, or else those that a search finds."""
    message = "".join(traceback.format_exception_only(error))[:_MOST_MESSAGE_CHARACTERS]
    rules = {rule for cache in caches for rule in layouts.of(cache) if _mentions(message, rule.kind.symptoms)}
    if not rules:
        return []

    # If the error leads to cache files and those are whole, damage elsewhere did not cause it. So the first source
    # that gives any suspect is the only one used.
    frames = _library_frames(error, caches)
    for texts in chain([_paths_in_message(message, error, caches)], (_texts_in(frame.f_locals) for frame in frames)):
        if named := list(_named_suspects(texts, caches, rules)):
            return named

    # There may be no path to find: a compile worker's error arrives as text, C++ has no frames, and Warp clears its
    # own. The dynamic loader does always name its file, so a broken library is never searched for.
    rules = {rule for rule in rules if rule.kind != damage.BROKEN_LIBRARY}
    raised_in = frames[0].f_code.co_filename if frames else ""
    involved = [cache for cache in caches if _mentions(f"{raised_in} {message}", cache.fragments)]
    return _search(involved or [cache for cache in caches if cache.has_anonymous_errors], rules, deadline)


def _named_suspects(texts: Iterable[str], caches: list[Cache], rules: set[Rule]) -> Iterator[_Suspect]:
    """Yield those of the texts that are the paths of cache files under one of the rules."""
    for text in islice(filter(os.path.isabs, texts), _MOST_VALUES):
        if not os.path.isfile(text):
            continue
        file = Path(os.path.normpath(text))
        for cache in caches:
            rule = layouts.rule_for(cache, file)
            if rule is not None and rule in rules:
                yield _Suspect(cache, file, rule, is_named_by_error=True)


def _search(caches: list[Cache], rules: set[Rule], deadline: float) -> Iterator[_Suspect]:
    """Yield the caches' files that come under one of the rules, until the deadline."""
    for cache in caches:
        if rules.isdisjoint(layouts.of(cache)):
            continue
        for folder in cache.folders():
            for entry in probe.walk(folder):
                if time.monotonic() >= deadline:
                    return
                rule = damage.rule_for(layouts.of(cache), Path(entry), folder)
                if rule is not None and rule in rules and entry.is_file(follow_symlinks=False):
                    yield _Suspect(cache, Path(entry), rule, is_named_by_error=False)


def _mentions(text: str, fragments: Iterable[str]) -> bool:
    """Return True if the text holds one of the lower-case fragments, whichever way its slashes lean."""
    text = text.lower().replace("\\", "/")
    return any(fragment in text for fragment in fragments)


def _paths_in_message(message: str, error: BaseException, caches: list[Cache]) -> Iterator[str]:
    """Yield the paths in the message that lie below a cache whose library took part in the error.

    The second condition matters because a cache's folder may be all of /tmp.
    """
    sources = " ".join(frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    for cache in caches:
        if _mentions(f"{sources} {message}", cache.fragments):
            for folder in cache.folders():
                # The folder may have spaces in its name, but what the libraries put below it has none.
                yield from re.findall(re.escape(folder) + r"[/\\][^\s:'\"]*\w", message)


def _library_frames(error: BaseException, caches: list[Cache]) -> list[FrameType]:
    """Return the traceback's innermost frames, as long as they belong to a cache's library.

    Frames of the standard library are passed over, since the error is usually raised in json or pickle.
    """
    fragments = [fragment for cache in caches for fragment in cache.fragments]
    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
    ]
    innermost = islice(reversed(frames), _MOST_FRAMES)
    return list(takewhile(lambda frame: _mentions(frame.f_code.co_filename, fragments), innermost))


def _texts_in(variables: dict[Any, object], depth: int = 2) -> Iterator[str]:
    """Yield the strings and paths among a frame's variables, and those inside its dicts and its `self`.

    This goes by `type()` and not `isinstance`, so that it runs no code of a tensor or a lazy proxy.
    """
    for name, value in list(islice(variables.items(), _MOST_VALUES)):
        if issubclass(type(value), (str, Path)):
            yield str(value)
        elif depth and type(value) is dict:
            yield from _texts_in(value, depth - 1)
        elif depth and type(name) is str and name == "self":
            with contextlib.suppress(AttributeError):
                yield from _texts_in(object.__getattribute__(value, "__dict__"), depth - 1)
