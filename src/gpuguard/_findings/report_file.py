"""A process's report file, which has one line of strict JSON for each finding."""

import json
import os
import time

from .._guard import warn_once
from .._signals import pass_on_signal
from .._text import printable
from .finding import Finding

#: It changes only if a reader of the earlier format would misread a line. A new field does not change it.
FORMAT = 1
NAME_PREFIX = "gpuguard-"
SUFFIX = ".jsonl"


class ReportFile:
    """It is made at the first finding, and is not held open, so a fork or a closed descriptor cannot harm it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # Two machines, or two runs in a container, may have the same process id.
        self._path = os.path.join(folder, f"{NAME_PREFIX}{time.time_ns()}-{os.getpid()}{SUFFIX}")
        self._has_failed = False

    def append(self, finding: Finding) -> None:
        """Write a finding at once. After a failure nothing more is written, since the last line may be cut off."""
        if self._has_failed:
            return
        line = json.dumps({"format": FORMAT, **finding.to_dict()}, allow_nan=False)
        try:
            os.makedirs(self._folder, exist_ok=True)
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(line + "\n")
        except OSError as error:
            pass_on_signal(error)
            self._has_failed = True
            warn_once(
                f"gpuguard cannot write its report to {printable(self._folder)} ({error.strerror}). The job goes on, "
                "and findings are still printed. To keep them, give `report` a folder that is writable and has room."
            )
