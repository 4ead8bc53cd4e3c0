"""Tells the user's code from installed packages, and names a line of either."""

import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from .._guard import PACKAGE
from .._report.out_of_range import Place

_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_GENERATED = ("<frozen", "<eval_with_key>")
# Libraries' code outside their packages: Inductor's and PyTorch Geometric's output, and models from the Hub.
_ELSEWHERE = re.compile(r"torchinductor_|[/\\](torch_geometric\.[^/\\]+\.py$|transformers_modules[/\\])")


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    if filename.startswith((PACKAGE, _STANDARD_LIBRARY, *_GENERATED)) or _PACKAGES.match(filename):
        return False
    torch = getattr(sys.modules.get("torch"), "__path__", ())  # it may be built from source
    return not filename.startswith(tuple(folder + os.sep for folder in torch)) and not _ELSEWHERE.search(filename)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def place_of(frame: FrameType | None) -> Place | None:
    return frame and Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def place_in(code: CodeType, instruction: int) -> Place:
    line = next(line for _, end, line in code.co_lines() if instruction < end)
    return Place(code.co_filename, line or 0, code.co_name)


def caller_of(frame: FrameType | None) -> Place | None:
    """The innermost line of the user's own code."""
    return place_of(next((each for each in outward(frame) if is_users(each.f_code.co_filename)), None))


def source(place: Place | None) -> str:
    """The line's text, if it is at hand."""
    return linecache.getline(place.filename, place.lineno) if place else ""


def _cell(filename: str) -> int | None:
    """IPython runs each cell as a file with a made-up name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(filename)
    return number if isinstance(number, int) else None


def short_name(place: Place) -> str:
    """`train.py:88`, `cell In[3], line 4` or `transformers/loss/loss_utils.py:44`."""
    if (cell := _cell(place.filename)) is not None:
        return f"cell In[{cell}], line {place.lineno}"
    installed = _PACKAGES.match(place.filename)
    name = place.filename[installed.end() :].replace(os.sep, "/") if installed else os.path.basename(place.filename)
    return f"{name}:{place.lineno}"
