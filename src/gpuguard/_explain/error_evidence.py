"""A line that tells of a failure, with the text around it."""

import re
import sys
from dataclasses import dataclass
from functools import cached_property

from .._notes import host

#: As Python and pytest print a frame, and as IPython does.
FRAME = re.compile(r'File "([^"\n]+)"|^File (\S.*?):\d+, in |^(Cell In ?\[|<ipython-input|\S+\.py in )', re.MULTILINE)
_PACKAGE = re.compile(r"/(?:site|dist)-packages/(\w+)[^ :]*")
_STANDARD_LIBRARY = re.compile(r"<frozen |/lib(64)?/(python[\d.]+/)?(?!.*-packages/)(\w+/)?\w+\.py$")
_WINDOWS = re.compile(r"\b[a-z]:[\\/]+\w\w|\\aten\\|\.(dll|pyd|exe)\b|winerror", re.IGNORECASE)
_POSIX = re.compile(r"(?<![\w:/\\])/(home|usr|opt|tmp|root|mnt|workspace|pytorch)/|/lib/python|aten/src|\.so\b|slurm")


def plain(text: str) -> str:
    """The form that the catalogue's patterns are written for."""
    return re.sub(r"\\+", "/", " ".join(text.lower().split()))


@dataclass
class Evidence:
    line: str
    #: The traceback that ends in this line, if there is one.
    traceback: str = ""
    #: The text that follows the line.
    after: str = ""
    #: Whether it comes from an exception, so that this process and this machine can be asked too.
    in_this_process: bool = False
    #: The last error before it that the catalogue does not know.
    earlier_error: str = ""

    @cached_property
    def text(self) -> str:
        return plain(self.line)

    @cached_property
    def frames(self) -> list[str]:
        """The files in the traceback, innermost first, but for the standard library's."""
        paths = [plain(found[1] or found[2] or "") for found in FRAME.finditer(self.traceback)]
        return [path for path in reversed(paths) if not _STANDARD_LIBRARY.search(path)]

    @cached_property
    def package(self) -> str | None:
        """The installed package that the line names, or else the one that raised it or called torch's operator."""
        frames = [path for path in self.frames if not re.search(r"/torch/(_ops\.py|_library/|_compile|_dynamo/)", path)]
        found = _PACKAGE.search(" ".join([self.text, *frames[:1]]))
        return found and found[1]

    @cached_property
    def on_windows(self) -> bool:
        """A log may come from another machine. Only if it holds no path does this one stand in."""
        for text in () if self.in_this_process else (self.line, self.traceback, self.after):
            if (windows := _WINDOWS.search(text)) or _POSIX.search(text):
                return bool(windows)
        return sys.platform == "win32"

    @cached_property
    def on_wsl(self) -> bool:
        if self.in_this_process:
            return host.is_wsl()
        return bool(re.search(r"\bwsl2?\b|/mnt/[a-z]/", self.traceback + self.line + self.after, re.IGNORECASE))
