"""Opens a log as people save it: plain, compressed, or as a notebook."""

import codecs
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator

from .failure import Failure
from .log_scan import list_failures, scan

#: A notebook is one JSON document, which has to be held whole. Any other log is read in bounded memory.
LARGEST_NOTEBOOK = 100 * 10**6
#: A small compressed file can unpack to terabytes.
LARGEST_UNPACKED = 10 * 10**9
#: logrotate leaves as many NULs at the start of a log as it has cut off. A file with more holds no text.
_MOST_NULS = 10**9
_CHUNK_BYTES = 2**16
#: Text has none of these bytes, unless it is in UTF-16, and about a twelfth of a binary file consists of them.
_CONTROL_BYTES = bytes([*range(1, 7), *range(16, 27), *range(28, 32)])
_MOST_CONTROL_SHARE = 0.03
#: The share is judged over the first bytes, and again over many more, since weights may follow a header in JSON.
#: So a log in which a job once printed some raw bytes is still read.
_FIRST_BYTES = 1000
_BYTES_JUDGED = 2**21

#: Modules by the first bytes of their files. Each is imported when needed, since Python can be built without it.
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_OTHER_FORMATS = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z", b"\x04\x22\x4d\x18": "lz4"}
_NOTEBOOK = re.compile(r'(?s)\s*\{\s*"(cells"\s*:\s*\[|nbformat|metadata".*?"(kernelspec|nbformat)")')
_PASS_THE_OUTPUT = "Save the failing cell's output as text, and pass that"


class UnreadableLog(ValueError):
    """The message completes the sentence "cannot read the log: "."""


def _decompressed(log: io.BufferedReader, module: str, caveats: list[str]) -> Iterator[bytes]:
    size = 0
    try:
        with importlib.import_module(module).open(log) as unpacked:
            # Unlike read, read1 gives all that it has before it finds the file's end missing.
            while size <= LARGEST_UNPACKED and (chunk := unpacked.read1(_CHUNK_BYTES)):
                size += len(chunk)
                yield chunk
    except Exception as error:  # Each format raises errors of its own.
        if not size:
            raise UnreadableLog(f"it is compressed, and {module} cannot unpack it: {error}") from None
        caveats.append(f"the file is unfinished or damaged, so only its first {size:,} bytes of text could be read.")
    if size > LARGEST_UNPACKED:
        raise UnreadableLog(f"it unpacks to more than {LARGEST_UNPACKED // 10**9} GB. Unpack it, and pass its end")


def _chunks(log: io.BufferedReader, caveats: list[str]) -> Iterator[bytes]:
    head = log.peek(8)
    for signature, name in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise UnreadableLog(f"it is packed with {name}. If it holds a log, unpack that: gz, bz2 and xz are opened")
    module = next((module for signature, module in _DECOMPRESSORS.items() if head.startswith(signature)), None)
    try:
        yield from _decompressed(log, module, caveats) if module else iter(lambda: log.read1(_CHUNK_BYTES), b"")
    except KeyboardInterrupt:  # It ends a job that hangs in a pipe, and what that wrote until then is the log.
        caveats.append("Ctrl-C stopped the reading.")


def _count_controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, _CONTROL_BYTES))


def _refusing_binary(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass on the chunks, from the first byte that is no NUL. Raise if they do not start as text does."""
    nuls = judged = controls = first_controls = 0
    for chunk in chunks:
        text = chunk.replace(b"\0", b"")
        nuls += 0 if text else len(chunk)
        if not judged:
            chunk = chunk.lstrip(b"\0")
            judged = _BYTES_JUDGED if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else 0
        if judged < _BYTES_JUDGED:
            first_controls += _count_controls(text[: max(0, _FIRST_BYTES - judged)])
            controls += _count_controls(text)
            judged += len(text)
        if nuls > _MOST_NULS or max(first_controls / _FIRST_BYTES, controls / _BYTES_JUDGED) > _MOST_CONTROL_SHARE:
            raise UnreadableLog("it is a binary file, and not text. Pass the file that has the job's output")
        if chunk:
            yield chunk


def _cell_outputs(notebook: str) -> list[tuple[int, str]]:
    """Return each cell's number and what it printed, in the order in which the cells ran."""
    cells = list(enumerate(json.loads(notebook)["cells"], 1))
    cells.sort(key=lambda numbered: numbered[1].get("execution_count") or float("inf"))
    outputs = []
    for number, cell in cells:
        texts = ["".join(out.get("text", "")) + "\n".join(out.get("traceback", ())) for out in cell.get("outputs", ())]
        outputs.append((number, "\n".join(text.removesuffix("\n") for text in texts)))
    return outputs


def _notebook_failures(chunks: Iterable[str]) -> Iterator[Failure]:
    pieces = []
    size = 0
    for chunk in chunks:
        pieces.append(chunk)
        size += len(chunk)
        if size > LARGEST_NOTEBOOK:
            raise UnreadableLog(f"it is a notebook of more than {LARGEST_NOTEBOOK // 10**6} MB. {_PASS_THE_OUTPUT}")
    try:
        outputs = _cell_outputs("".join(pieces))
    except MemoryError:
        raise UnreadableLog(f"it is a notebook that does not fit in memory. {_PASS_THE_OUTPUT}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UnreadableLog(f"it starts as a notebook, but is not a whole one ({error}). Save it again") from None
    for number, text in outputs:
        yield from scan([text], f"cell {number}, line")


def read_text(chunks: Iterator[str]) -> list[Failure]:
    """Return the failures in the text of a log or a notebook, the most important first."""
    head = next(chunks, "")
    chunks = itertools.chain([head], chunks)
    return list_failures(_notebook_failures(chunks) if _NOTEBOOK.match(head) else scan(chunks))


def read_file(log: io.BufferedReader) -> tuple[list[Failure], list[str]]:
    """Return the failures in a log or a notebook, and a sentence for each reason why not all of it was read."""
    caveats: list[str] = []
    chunks = _refusing_binary(_chunks(log, caveats))
    head = next(chunks, b"")
    text = codecs.iterdecode(itertools.chain([head], chunks), json.detect_encoding(head), "replace")
    return read_text(text), caveats
