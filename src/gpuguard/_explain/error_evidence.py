"""What the catalogue can draw on: an error's line, the text around it, and facts about the process that raised it."""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._settings import Settings

#: A frame of a traceback, as Python and pytest print it, and as IPython does.
FRAME = re.compile(r'File "([^"\n]+)"|^File (\S.*?):\d+, in |^(Cell In ?\[|<ipython-input|\S+\.py in )', re.MULTILINE)
_PACKAGE = re.compile(r"/(?:site|dist)-packages/(\w+)[^ :]*")
_STANDARD_LIBRARY = re.compile(r"<frozen |/lib(64)?/(python[\d.]+/)?(?!.*-packages/)(\w+/)?\w+\.py$")
_TORCH_DISPATCH = re.compile(r"/torch/(_ops\.py|_library/|_compile|_dynamo/)")
_WINDOWS = re.compile(r"\b[a-z]:[\\/]+\w\w|\\aten\\|\.(dll|pyd|exe)\b|winerror", re.IGNORECASE)
_POSIX = re.compile(r"(?<![\w:/\\])/(home|usr|opt|tmp|root|mnt|workspace|pytorch)/|/lib/python|aten/src|\.so\b|slurm")
_CUPY = re.compile(r"\bcupy(_backends|x)?[./\\ ]|\bcuda(runtime|driver)error: |allocated so far", re.IGNORECASE)
_WSL = re.compile(r"\bwsl2?\b|/mnt/[a-z]/", re.IGNORECASE)


def normalize(text: str) -> str:
    """Return the text as the catalogue's patterns expect it: lower case, single spaces and forward slashes."""
    return re.sub(r"\\+", "/", " ".join(text.lower().split()))


@dataclass(frozen=True)
class ProcessFacts:
    """What is known of the process that raised an error. None of it is known of a log."""

    #: gpuguard's settings, or None if it is off.
    settings: Settings | None
    #: The settings that an argument, a variable or a scope gave, and whether a `guard()` block is open.
    chosen: Mapping[str, Any]
    in_scope: bool
    failed_guards: Collection[str]
    environment: Mapping[str, str]
    #: Whether the program has imported the library.
    has_torch: bool
    has_cupy: bool
    on_wsl: bool
    launch_blocking: bool
    cudnn_enabled: bool
    #: The path of Python.h if it is missing, and the Debian package that has it.
    missing_python_header: str | None
    python_headers_package: str
    #: These two ask the driver, so they are called only if the advice needs them. Each returns None if it cannot tell.
    watchdog: Callable[[], str | None]
    cupy_wheel_advice: Callable[[], str | None]

    @property
    def expandable_segments(self) -> str | None:
        """The name of the variable that turns expandable segments on, or None."""
        for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
            if "expandable_segments:True" in self.environment.get(name, "").replace(" ", ""):
                return name
        return None


@dataclass
class Evidence:
    """The line that tells of a failure, and what is known around it."""

    line: str
    #: The traceback that ends in this line, if there is one.
    traceback: str = ""
    #: The text that follows the line.
    after: str = ""
    process: ProcessFacts | None = None

    @cached_property
    def text(self) -> str:
        """The line, normalized."""
        return normalize(self.line)

    @cached_property
    def frames(self) -> list[str]:
        """The files of the traceback, innermost first, without those of the standard library."""
        paths = [normalize(frame[1] or frame[2] or "") for frame in FRAME.finditer(self.traceback)]
        return [path for path in reversed(paths) if not _STANDARD_LIBRARY.search(path)]

    @cached_property
    def package(self) -> str | None:
        """The installed package that the line names, or else the one that raised it or called torch's operator."""
        frames = [path for path in self.frames if not _TORCH_DISPATCH.search(path)]
        match = _PACKAGE.search(" ".join([self.text, *frames[:1]]))
        return match[1] if match else None

    @property
    def was_raised_by_cupy(self) -> bool:
        return bool(_CUPY.search(" ".join([self.text, *self.frames[:1]])))

    @property
    def is_without_torch(self) -> bool:
        """Whether the program uses CuPy, and no torch. Of a log, the text around the error decides."""
        if self.process:
            return not self.process.has_torch and (self.process.has_cupy or self.was_raised_by_cupy)
        text = self.traceback + self.line + self.after
        return bool(_CUPY.search(text)) and not re.search(r"torch|\baten\b", text)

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
        if self.process:
            return self.process.on_wsl
        return bool(_WSL.search(self.traceback + self.line + self.after))
