"""Traces an error to the damaged cache entry behind it.

A file is named only if it fails its own test, and the error is one that such damage causes.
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
from typing import Any

from . import damage, probe
from .cache import Cache
from .repair import CachesGuard

_SEARCH_SECONDS = 1.0
_MOST_ERRORS = 8  # of a chain
_MOST_FRAMES = 3
_MOST_VALUES = 256  # of one frame, object or dict
_MOST_CHARACTERS = 100_000  # of a message


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Inductor raises its wrapper `from None`, so a hidden context counts too."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _mentions(text: str, fragments: Iterable[str]) -> bool:
    text = text.lower().replace("\\", "/")
    return any(fragment in text for fragment in fragments)


def _library_frames(error: BaseException, caches: list[Cache]) -> list[FrameType]:
    """The innermost frames, if they are a cache's library's. Those of json, pickle and the like do not count."""
    fragments = [fragment for cache in caches for fragment in cache.fragments]
    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
    ]
    return list(takewhile(lambda frame: _mentions(frame.f_code.co_filename, fragments), frames[::-1][:_MOST_FRAMES]))


def _texts_in(values: dict[Any, Any], depth: int = 2) -> Iterator[str]:
    """A frame's strings and paths, and those of its dicts and its `self`. Tensors and proxies are not touched."""
    for name, value in list(islice(values.items(), _MOST_VALUES)):
        if issubclass(type(value), (str, Path)):
            yield str(value)
        elif depth and type(value) is dict:
            yield from _texts_in(value, depth - 1)
        elif depth and type(name) is str and name == "self":
            with contextlib.suppress(AttributeError):
                yield from _texts_in(object.__getattribute__(value, "__dict__"), depth - 1)


def _paths_in(message: str, error: BaseException, caches: list[Cache]) -> Iterator[str]:
    """A cache may be all of /tmp, so a path below it counts only if the cache's library took part in the error."""
    sources = " ".join(frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    for cache in caches:
        for folder in cache.folders() if _mentions(f"{sources} {message}", cache.fragments) else ():
            # The folder may have spaces in its name, but what the libraries put below it has none.
            yield from re.findall(re.escape(folder) + r"[/\\][^\s:'\"]*\w", message)


def _suspects(error: BaseException, caches: list[Cache], deadline: float) -> Iterator[tuple[Cache, Path, bool]]:
    """The files whose damage would give this error, and whether the error itself leads to them."""
    message = "".join(traceback.format_exception_only(error))[:_MOST_CHARACTERS]
    fitting = {rule for cache in caches for rule in cache.damage if _mentions(message, rule.symptoms)}
    if not fitting:
        return
    frames = _library_frames(error, caches)
    for texts in chain([_paths_in(message, error, caches)], (_texts_in(frame.f_locals) for frame in frames)):
        files = [Path(text) for text in islice(filter(os.path.isabs, texts), _MOST_VALUES) if os.path.isfile(text)]
        leads = [(cache, file, True) for file in files for cache in caches if cache.owns(file)]
        if leads := [lead for lead in leads if damage.rule_for(lead[0].damage, lead[1]) in fitting]:
            yield from leads
            return  # if these are whole, damage elsewhere is beside the point

    # A compile worker's error arrives as text, C++ keeps no frames, and Warp clears its own.
    fitting = {rule for rule in fitting if rule.damage != damage.LIBRARY}  # the loader names its file: no guessing
    origin = frames[0].f_code.co_filename if frames else ""
    implicated = [cache for cache in caches if _mentions(f"{origin} {message}", cache.fragments)]
    for cache in implicated or [cache for cache in caches if cache.fails_namelessly]:
        if fitting.intersection(cache.damage):
            for entry in takewhile(lambda _: time.monotonic() < deadline, probe.walk(*cache.folders())):
                if entry.is_file(follow_symlinks=False) and damage.rule_for(cache.damage, Path(entry)) in fitting:
                    yield cache, Path(entry), False


def note(error: BaseException) -> str | None:
    """Names the damaged file and the command that removes it, if there is one behind this error."""
    caches = [cache for cache in CachesGuard().caches if not cache.holds_others]
    deadline = time.monotonic() + _SEARCH_SECONDS
    for link in reversed(list(islice(_chain(error), _MOST_ERRORS))):
        for cache, file, sure in _suspects(link, caches, deadline):
            if kind := damage.damage_in(cache.damage, file):
                return (
                    f"gpuguard: a damaged entry in the {cache.name} cache{'' if sure else ', perhaps the cause'}\n"
                    f"  file     {file} is a {kind}\n"
                    f"  remove   {damage.removal(file)}\n"
                    "The next run builds it again. `gpuguard doctor` looks for others."
                )
    return None
