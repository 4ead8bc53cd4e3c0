"""Traces an error to the damaged cache entry behind it, and words the note that names the file.

A truncated entry gives an error such as a bare `JSONDecodeError`, which rarely names the file, and a compile worker's
error arrives as mere text. So the caches of the libraries that took part in the error are searched. A file is named
only if it has its cache's layout, fails its own test, and has the kind of damage that causes this error.
"""

import os
import re
import time
import traceback
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from .._text import printable
from . import damage, probe
from .cache import Cache
from .repair import CachesGuard

# These bound the work that one error can cause.
_SEARCH_SECONDS = 3.0
_MOST_CHARACTERS = 1_000_000


def note(error: BaseException) -> str | None:
    """Return a note that names the damaged file behind this error and says how to remove it, or None."""
    # Most of numba's entries lie beside their source, where no search would look. Its frame has the path.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("_load_index", "_load_data") and "numba" in frame.f_code.co_filename:
            file = Path(str(frame.f_locals.get("path") or getattr(frame.f_locals.get("self"), "_index_path", "none")))
            if (rule := damage.rule_for("numba", file, str(file.parent))) and rule.finds_damage(file):
                return _format("numba", file, rule, is_sure=True)
    # This has the chained errors too, and the path of each frame, which shows the libraries that took part.
    text = "".join(traceback.format_exception(error))[:_MOST_CHARACTERS]
    deadline = time.monotonic() + _SEARCH_SECONDS
    for cache in CachesGuard().caches:
        # A file's path alone is not enough, because a cache's folder may be all of /tmp.
        if _mentions(text, cache.fragments) and (found := _search(cache, text, deadline)):
            return found
    return None


def _mentions(text: str, fragments: Iterable[str]) -> bool:
    """Return True if the text holds one of the lower-case fragments, whichever way its slashes lean."""
    text = text.lower().replace("\\", "/")
    return any(fragment in text for fragment in fragments)


def _search(cache: Cache, error_text: str, deadline: float) -> str | None:
    """Return the note for the first of the cache's files whose damage would give this error, or None."""
    kinds = {rule.kind for rule in damage.LAYOUTS.get(cache.name, ()) if _mentions(error_text, rule.kind.symptoms)}
    for folder in cache.folders() if kinds else ():
        # The folder may have spaces in its name, but what the libraries put below it has none.
        named = list(map(Path, re.findall(re.escape(os.path.join(folder, "")) + r"[^\s:'\"]*\w", error_text)))
        # The dynamic loader always names its file, so a broken library is never searched for.
        others = () if damage.LIBRARY in kinds else map(Path, probe.walk(folder))
        for file in chain(named, others):
            if time.monotonic() >= deadline:
                return None
            rule = damage.rule_for(cache.name, file, folder)
            if rule and rule.kind in kinds and rule.finds_damage(file):
                # Any other file may be named only by our own guess, in a note on an earlier error of the chain.
                return _format(cache.name, file, rule, is_sure=rule.kind is damage.LIBRARY)
    return None


def _format(cache_name: str, file: Path, rule: damage.Rule, *, is_sure: bool) -> str:
    return (
        f"gpuguard: a damaged entry in the {cache_name} cache{'' if is_sure else ', perhaps the cause'}\n"
        f"  file     {printable(str(file))} is a {rule.kind.description}\n"
        f"  remove   {rule.removal_command(file) or damage.BY_HAND}\n"
        "The next run builds it again. `gpuguard doctor` looks for other damaged entries."
    )
