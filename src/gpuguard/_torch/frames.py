"""Tells the user's code from installed packages, and names a line of either. It imports no torch."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from .._guard import PACKAGE
from .._text import printable

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: How the names of the files that torch.fx generates begin.
FX_GENERATED = "<eval_with_key>"
# Libraries also run code from outside their packages: Inductor's and PyTorch Geometric's output, and Hub models.
_LIBRARY_CODE_ELSEWHERE = re.compile(r"torchinductor_|[/\\](torch_geometric\.[^/\\]+\.py$|transformers_modules[/\\])")


class SourceLine(NamedTuple):
    filename: str
    lineno: int
    function: str


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Return whether a file is the user's own, as against a library's, Python's or gpuguard's."""
    if filename.startswith((PACKAGE, _STANDARD_LIBRARY, FX_GENERATED, "<frozen")) or _INSTALLED.match(filename):
        return False
    # A torch that was built from source is not in site-packages.
    torch_folders = tuple(folder + os.sep for folder in getattr(sys.modules.get("torch"), "__path__", ()))
    return not filename.startswith(torch_folders) and not _LIBRARY_CODE_ELSEWHERE.search(filename)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, then its caller, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def line_of(frame: FrameType | None) -> SourceLine | None:
    """Return the line that a frame is running."""
    if frame is None:
        return None
    return SourceLine(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def line_at(code: CodeType, instruction: int) -> SourceLine:
    """Return the line of a frame that is gone, from its `f_code` and `f_lasti`."""
    lineno = next(lineno for _, end, lineno in code.co_lines() if instruction < end)
    return SourceLine(code.co_filename, lineno or 0, code.co_name)


def caller_of(frame: FrameType | None) -> SourceLine | None:
    """Return the innermost line of the user's own code."""
    return line_of(next((outer for outer in outward(frame) if is_users(outer.f_code.co_filename)), None))


def _notebook_cell(filename: str) -> int | None:
    """Return the number of the cell that IPython runs under this made-up file name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(filename)
    return number if isinstance(number, int) else None


def short_name(line: SourceLine) -> str:
    """Return `train.py:88`, `cell In[3], line 4` or `transformers/loss/loss_utils.py:44`."""
    cell = _notebook_cell(line.filename)
    if cell is not None:
        return f"cell In[{cell}], line {line.lineno}"
    installed = _INSTALLED.match(line.filename)
    name = line.filename[installed.end() :].replace(os.sep, "/") if installed else os.path.basename(line.filename)
    return f"{printable(name)}:{line.lineno}"


def describe_location(line: SourceLine | None, caller: SourceLine | None) -> str | None:
    """Return a message's `where` row: the user's line, and then the library's line if one made the call."""
    first = caller or line
    if first is None:
        return None
    text = f"{short_name(first)} in {printable(first.function)}"
    return f"{text}, through {short_name(line)}" if line and line != first else text
