"""Reads a log as people have it: compressed, in UTF-16, or as a notebook."""

import codecs
import contextlib
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from . import log_scan as scan
from .selection import Verdict

#: By a file's first bytes. Each is imported when needed, since Python can be built without it.
_OPENERS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_OTHER_FORMATS = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z", b"\x04\x22\x4d\x18": "lz4"}
_NOTEBOOK = re.compile(rb'(?s)(\xef\xbb\xbf)?\s*\{\s*"(cells"\s*:\s*\[|nbformat|metadata".*?"(kernelspec|nbformat)")')


class UnreadableLog(ValueError):
    pass


def _chunks(log: io.BufferedReader) -> Iterator[bytes]:
    head = log.peek(8)
    for start, name in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise UnreadableLog(f"it is compressed with {name}. Unpack it first: only gz, bz2 and xz are opened")
    module = next((name for start, name in _OPENERS.items() if head.startswith(start)), None)
    # Ctrl-C ends a job that hangs, and what it wrote until then is the log.
    with contextlib.suppress(KeyboardInterrupt):
        if module is None:
            yield from iter(lambda: log.read1(scan.CHUNK_BYTES), b"")
            return
        try:
            with importlib.import_module(module).open(log) as unpacked:
                yield from iter(lambda: unpacked.read(scan.CHUNK_BYTES), b"")
        except Exception as error:  # each format has its own
            raise UnreadableLog(f"it is compressed, and {module} cannot unpack it: {error}") from None


def _outputs(notebook: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """Each cell's number and what it printed, in the order in which they ran."""
    cells = sorted(enumerate(notebook["cells"], 1), key=lambda pair: pair[1].get("execution_count") or float("inf"))
    for number, cell in cells:
        texts = [
            "".join(each.get("text", "")) + "\n".join(each.get("traceback", ())) for each in cell.get("outputs", ())
        ]
        yield number, "\n".join(text.removesuffix("\n") for text in texts)


def read(log: io.BufferedReader) -> Verdict:
    verdict, chunks = Verdict(), _chunks(log)
    head = next(chunks, b"")
    chunks = itertools.chain([head], chunks)
    if "16" in (encoding := json.detect_encoding(head)):
        chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    if _NOTEBOOK.match(head):
        data = b"".join(chunks)
        try:
            outputs = list(_outputs(json.loads(data)))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnreadableLog(f"it starts as a notebook, but is not a whole one ({error}). Save it again") from None
        for number, text in outputs:
            verdict.progress(bool(text))
            scan.scan([text.encode(errors="replace")], verdict, f"cell {number}, ")
    else:
        scan.scan(chunks, verdict)
    verdict.end()
    return verdict
