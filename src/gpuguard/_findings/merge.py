"""Reads the report files of all of a job's processes, and keeps each distinct finding once."""

import functools
import json
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any

from .._text import printable
from .finding import Finding
from .report_file import FORMAT, NAME_PREFIX, SUFFIX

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
