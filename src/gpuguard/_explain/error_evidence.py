"""What the catalogue can draw on: an error's line, the text around it, and facts about the process that raised it."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from .._cuda import blocking
from .._guard import Guard
from .._settings import Settings

#: A frame of a traceback, as Python and pytest print it, and as IPython does.
FRAME = re.compile(r'File "([^"\n]+)"|^File (\S.*?):\d+, in |^(Cell In ?\[|<ipython-input|\S+\.py in )', re.MULTILINE)
_STANDARD_LIBRARY = re.compile(r"<frozen |/lib(64)?/(python[\d.]+/)?(?!.*-packages/)(\w+/)?\w+\.py$")
_WINDOWS = re.compile(r"\b[a-z]:[\\/]+\w\w|\\aten\\|\.(dll|pyd|exe)\b|winerror", re.IGNORECASE)
_POSIX = re.compile(r"(?<![\w:/\\])/(home|usr|opt|tmp|root|mnt|workspace|pytorch)/|/lib/python|aten/src|\.so\b|slurm")
# Within a path only the package counts, since an environment or a project that uses torch may be named cupy.
_CUPY = re.compile(
    r"((?<![\w/\\-])|-packages[/\\])cupy(_backends|x)?[./\\ ]|\bcuda(runtime|driver)error: |allocated so far",
    re.IGNORECASE,
)


def normalize(text: str) -> str:
    """Return the text as the catalogue's patterns expect it: lower case, single spaces and forward slashes."""
    return re.sub(r"\\+", "/", " ".join(text.lower().split()))


class Process(Protocol):
    """gpuguard's session. `_wiring.row.Host` describes these."""

    settings: Settings | None
    chosen: dict[str, Any]
    in_scope: bool
    guards: dict[str, Guard]


@dataclass
class Evidence:
    """The line that tells of a failure, and what is known around it."""

    line: str
    #: The traceback that ends in this line, if there is one.
    traceback: str = ""
    #: The text that follows the line.
    after: str = ""
    #: It is given only if this very process raised the error. Then its environment is evidence too.
    process: Process | None = None

    @property
    def settings(self) -> Settings | None:
        return self.process.settings if self.process else None

    def variable(self, name: str) -> str:
        """Return a variable of the environment, or "" if it is not set or this is a log."""
        return os.environ.get(name, "") if self.process else ""

    @property
    def launches_block(self) -> bool:
        # The driver reads the variable once, so launches stay blocking after a scope that set it has closed.
        guard = self.process and self.process.guards.get("launch_blocking")
        return getattr(guard, "driver_has_it", False) or self.variable(blocking.VARIABLE) == "1"

    @cached_property
    def text(self) -> str:
        """The line, normalized."""
        return normalize(self.line)

    @cached_property
    def frames(self) -> list[str]:
        """The files of the traceback, innermost first, without those of the standard library."""
        paths = [normalize(frame[1] or frame[2] or "") for frame in FRAME.finditer(self.traceback)]
        return [path for path in reversed(paths) if not _STANDARD_LIBRARY.search(path)]

    @property
    def is_without_torch(self) -> bool:
        """Whether the program uses CuPy, and no torch. Of a log, the text around the error decides."""
        text = self.traceback + self.line + self.after
        if self.process:
            return not sys.modules.get("torch") and bool("cupy_backends" in sys.modules or _CUPY.search(text))
        return bool(_CUPY.search(text)) and not re.search(r"torch|\baten\b", text)

    @property
    def comes_from_cupy(self) -> bool:
        return self.is_without_torch or bool(_CUPY.search(" ".join([self.text, *self.frames[:1]])))

    @property
    def on_windows(self) -> bool:
        """Whether the job ran on Windows. A log may come from another machine, so its paths decide if it has any."""
        if self.process is None:
            for text in (self.line, self.traceback, self.after):
                if _WINDOWS.search(text):
                    return True
                if _POSIX.search(text):
                    return False
        return sys.platform == "win32"

    @property
    def on_wsl(self) -> bool:
        """Whether the job ran on Linux under Windows, which uses Windows' driver."""
        if self.process:
            return sys.platform == "linux" and "microsoft" in platform.release().lower()
        return bool(re.search(r"(?i)\bwsl2?\b|/mnt/[a-z]/", self.traceback + self.line + self.after))
