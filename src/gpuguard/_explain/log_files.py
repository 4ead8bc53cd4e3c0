"""Opens a log as people save it: plain, compressed, or as a notebook."""

import codecs
import contextlib
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterator

from .earlier_findings import EarlierFindings
from .events import Event, Progress
from .log_scan import scan
from .selection import FailureSelector, Selection

_CHUNK_BYTES = 2**16
#: Modules by the first bytes of their files. Each is imported when needed, since Python can be built without it.
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_OTHER_FORMATS = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z", b"\x04\x22\x4d\x18": "lz4"}
_NOTEBOOK = re.compile(r'(?s)\s*\{\s*"(cells"\s*:\s*\[|nbformat|metadata".*?"(kernelspec|nbformat)")')


class UnreadableLog(ValueError):
    """The message completes the sentence "cannot read the log: "."""


def _decompressed(log: io.BufferedReader, module: str) -> Iterator[bytes]:
    try:
        with importlib.import_module(module).open(log) as unpacked:
            yield from iter(lambda: unpacked.read(_CHUNK_BYTES), b"")
    except Exception as error:  # Each format raises errors of its own.
        raise UnreadableLog(f"it is compressed, and {module} cannot unpack it: {error}") from None


def _chunks(log: io.BufferedReader) -> Iterator[bytes]:
    head = log.peek(8)
    for signature, name in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise UnreadableLog(f"it is compressed with {name}. Unpack it first: only gz, bz2 and xz are opened")
    for signature, module in _DECOMPRESSORS.items():
        if head.startswith(signature):
            yield from _decompressed(log, module)
            return
    # Ctrl-C ends a job that hangs in a pipe, and what it wrote until then is the log.
    with contextlib.suppress(KeyboardInterrupt):
        yield from iter(lambda: log.read1(_CHUNK_BYTES), b"")


def _cell_outputs(notebook: str) -> list[tuple[int, str]]:
    """Return each cell's number and what it printed, in the order in which the cells ran."""
    cells = list(enumerate(json.loads(notebook)["cells"], 1))
    cells.sort(key=lambda numbered: numbered[1].get("execution_count") or float("inf"))
    outputs = []
    for number, cell in cells:
        texts = ["".join(out.get("text", "")) + "\n".join(out.get("traceback", ())) for out in cell.get("outputs", ())]
        outputs.append((number, "\n".join(text.removesuffix("\n") for text in texts)))
    return outputs


def _notebook_events(notebook: str) -> Iterator[Event]:
    try:
        outputs = _cell_outputs(notebook)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableLog(f"it starts as a notebook, but is not a whole one ({error}). Save it again") from None
    for number, text in outputs:
        if text:
            yield Progress.STEP
            yield from scan([text], f"cell {number}, line", continues_a_log=True)


def read_text(chunks: Iterator[str]) -> Selection:
    """Return the failure that ended the job, from the text of its log or notebook."""
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    selector = FailureSelector()
    findings = EarlierFindings()
    for event in _notebook_events("".join(chunks)) if _NOTEBOOK.match(head) else scan(chunks):
        if not findings.take(event):
            selector.add(event)
    return findings.connect(selector.finish())


def read_file(log: io.BufferedReader) -> Selection:
    """Return the failure that ended the job, from its log or notebook."""
    chunks = _chunks(log)
    head = next(chunks, b"")
    # The NULs at the start of a log that was truncated in place would be taken for UTF-32.
    encoding = json.detect_encoding(head if any(head[:2]) else b"")
    return read_text(codecs.iterdecode(itertools.chain([head], chunks), encoding, "replace"))
