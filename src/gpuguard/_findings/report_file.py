"""Writes a process's report file, which has a line of strict JSON for each finding, and merges those of a job."""

import functools
import json
import os
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any

from .._guard import warn_once
from .._signals import pass_on_signal
from .._text import printable
from .finding import Finding

#: It changes only if a reader of the earlier format would misread a line. A new field does not change it.
FORMAT = 1
NAME_PREFIX = "gpuguard-"
SUFFIX = ".jsonl"
#: A finding takes a few thousand bytes.
LONGEST_LINE = 2**24
#: The fields by which findings are merged, sorted and printed.
_TYPES: dict[str, tuple[type, ...]] = {
    "kind": (str,),
    "outcome": (str,),
    "message": (str,),
    "time": (float, int),
    "sample": (int, NoneType),
    "rank": (int, NoneType),
    "source": (str, NoneType),
    "dataset": (str, NoneType),
    "candidates": (list, NoneType),
}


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


class UnreadableReport(Exception):
    """Its text names the cause and the remedy."""


def read_folder(folder: Path, on_damage: Callable[[str], None]) -> list[Finding]:
    """Return the distinct findings, oldest first. `on_damage` is told of each file that has lines left out."""
    earliest: dict[Hashable, dict[str, Any]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix == SUFFIX and path.is_file():
            for fields in _read_file(path, on_damage):
                key = _identity(fields)
                if key not in earliest or fields["time"] < earliest[key]["time"]:
                    earliest[key] = fields
    return sorted(map(Finding._from_dict, earliest.values()), key=lambda finding: finding.time)


def _identity(fields: dict[str, Any]) -> Hashable:
    """Every rank may meet the same sample. Anything else is a repeat only if the same rank has said the same."""
    sample = (fields.get("dataset"), fields.get("sample"), fields.get("source"))
    if fields.get("sample") is not None and fields["outcome"] in ("skipped", "tolerated"):
        return fields["outcome"], sample
    return fields["outcome"], sample, fields.get("rank"), fields["message"]


def _read_file(path: Path, on_damage: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    name = printable(path.name)
    damaged = 0
    first_damaged = 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(functools.partial(file.readline, LONGEST_LINE), b""), 1):
            fields = _parse(line, name)
            if fields is not None:
                yield fields
            elif number == 1 and not path.name.startswith(NAME_PREFIX):
                return  # The folder may also hold the job's own logs.
            elif len(line) == LONGEST_LINE:
                raise UnreadableReport(f"line {number} of {name} is over 16 MB, so it is no finding. Move that file.")
            elif line.strip():
                damaged += 1
                first_damaged = first_damaged or number
    if damaged:
        others = f", and so are {damaged - 1:,} more" if damaged > 1 else ""
        on_damage(f"line {first_damaged} of {name} is cut off or damaged, and is left out{others}.")


def _parse(line: bytes, name: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or type(fields.get("format")) is not int:
        return None
    if fields["format"] > FORMAT and (name.startswith(NAME_PREFIX) or "kind" in fields):
        raise UnreadableReport(
            f"{name} has format {fields['format']}, which is newer than format {FORMAT} that this version reads. "
            "Upgrade gpuguard."
        )
    value = fields.get("value")
    has_value = isinstance(value, int | float | None) or value in ("nan", "inf", "-inf")
    return fields if has_value and all(type(fields.get(field)) in types for field, types in _TYPES.items()) else None
