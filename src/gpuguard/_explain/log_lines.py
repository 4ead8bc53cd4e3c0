"""Tells what kind of line a line of a log is: quoted source, a warning or an error."""

import itertools
import re
from collections.abc import Iterator

from .._text import printable, without_secrets
from .catalogue.entry import CUDA, Entry, Kind
from .error_evidence import FRAME, Evidence
from .failure import Failure, Severity

#: The pattern of a phrase of the catalogue, and its entry.
Phrase = tuple[str, Entry]
#: A line's number, its text, and the phrases that it may hold.
Line = tuple[int, str, list[Phrase]]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\xa0\u2028-\u202e\u2066-\u2069\ufeff]")
_SOURCE_CODE = re.compile(
    r"""^(?:\[\w+\]:\ ?|\d+:\ )?(?:                               # a launcher's label for the rank, and then:
        \s*-+>\ ?\d+\ | \s{2,}\d+\ (?![\w.]+Error:\ )[ a-z\#'"]   # a numbered line of IPython's,
      | \s*│\ +(?:❱\ +)?\d+\                                      # or of rich's,
      | In\ ?\[\d*\]: | \s+\.\.\.: | >>>\ | \++\ | \s*\#\         # a prompt, a shell's trace or a comment,
      | >?\s*(?:(?:if|elif|raise|except|assert|return|with|and|or)\ | print\( | [\w.]+\ =\ ).*['"\#]  # a statement,
      | \s+(?:f?['"][^'"]*['"](?!:) | [a-z_][\w.]*\(f?['"])       # or the rest of one
    ) | ['"]\ (?:not\ )?in\ (?:str\(|repr\(|\w+\.args|(?:e|err|msg|message)\b) | match=r?['"]  # a test for an error
    """,
    re.VERBOSE,
)
_ADVICE = re.compile(r"\b(if you|in case|to (avoid|prevent|debug)|tip:|hint:)", re.IGNORECASE)
# NCCL calls its errors warnings.
_WARNING = re.compile(r"(?<!nccl )(warn(ing)?|\binfo)\b|\bdebug\b|\[w\d* |\b[wi]\d{4} ", re.IGNORECASE)
# TensorFlow logs errors whenever it is imported next to torch, and they are harmless.
_TENSORFLOW = re.compile(r"\b[WIE] (tensorflow|external)/|\b(cuda_(driver|platform|dnn|blas|fft)|dso_loader)\.cc")
_EXCEPTION = re.compile(r"(?<![\w'\"(.])(?:\w+\.)*[A-Z]\w*(?:Error|Exception)(?:: |:?$)|KeyboardInterrupt$|what\(\): ")
_KILLED = re.compile(r"DUE TO TIME LIMIT|DUE TO PREEMPTION|Segmentation fault|(^|\d )Killed\b|\.py: error: ")
#: Each line that `unknown_error` accepts holds one of these, and so does the first line of a message of gpuguard's.
CRASH_WORDS = re.compile(r"Error|\.py: error|Exception|Interrupt|what\(\): |DUE TO |Segmentation fault|Killed|gpuguard")
#: What gloo and the store raise on a rank whose peer has died. The catalogue has NCCL's errors.
LOST_PEER = re.compile(r"(?i)connection (reset|closed)|socket timeout|timed out waiting \d+ms|Dist\w+Error")
_SECONDARY = re.compile(
    r"ChildFailed|ProcessExited|ProcessRaised|CalledProcess|SignalException|Ray\w+Error|EngineDead|Caught \w+ in "
    r"|BrokenPipe|EOFError: ?$|ConnectionRefused|exited unexpectedly|KeyboardInterrupt|Engine core|Worker (failed|proc)"
    r"|Error (building extension|compiling objects)"
)

_TRACEBACK = "Traceback (most recent call last)"
#: How a DataLoader, DataParallel and spawn introduce a child's traceback within their own error.
_CHILD_TRACEBACK = re.compile(r"Original Traceback|terminated with the following error:")
#: A library's own `<module>` frame does not count, because libraries log what they catch while they are imported.
_TOP_OF_THE_PROGRAM = re.compile(
    r"^(?!.*-packages[/\\]).*in <module>|in _run_module_as_main|in _bootstrap\s*$|Cell In ?\[|<ipython-input"
    r"|Error executing job",
    re.MULTILINE,
)
_LONGEST_MESSAGE = 16  # lines, from a traceback's last frame to the end of its error's message


def cleaned(line: str) -> str:
    """Return a log's line with spaces in place of the characters that a terminal would act on."""
    return _CONTROL_CHARACTER.sub(" ", line).rstrip()


def is_source_of_frame(line: str, previous: str) -> bool:
    """Return True for the source line below a frame. It is indented further, whatever a launcher put before both."""
    column = previous.find('File "')
    return column >= 0 and ", line " in previous and line[max(0, column - 1) : column + 2].isspace()


def is_quotation(line: str, phrase_start: int) -> bool:
    """Return True if the line only quotes an error's words, as source code, advice and gpuguard's warnings do."""
    before = line[:phrase_start]
    is_advice = _ADVICE.search(before) and not _EXCEPTION.search(before)
    return bool(is_advice or "GuardWarning: " in before or _SOURCE_CODE.search(line) or _TENSORFLOW.search(before))


def traceback_above(upwards: Iterator[str]) -> str:
    """Return the traceback that a line belongs to, with its two lines of introduction, from the lines above it."""
    lines = []
    for line in upwards:
        lines.append(line)
        if FRAME.search(line) or _TRACEBACK in line:
            break
        if len(lines) == _LONGEST_MESSAGE:
            return ""
    else:
        return ""
    for line in itertools.chain([lines.pop()], upwards):
        lines.append(line)
        if _TRACEBACK in line:
            lines += itertools.islice(upwards, 2)
            # A child's traceback is part of its parent's error, and only the parent's shows whether that was caught.
            if not _CHILD_TRACEBACK.search("".join(lines[-3:])):
                break
    return "".join(f"{line.rstrip()}\n" for line in reversed(lines))


def is_uncaught(line: str, traceback: str) -> bool:
    # The lines that introduce a traceback may be the end of another one, so of them only Hydra's counts.
    introduction, _, frames = traceback.partition(_TRACEBACK) if _TRACEBACK in traceback else ("", "", traceback)
    return bool(_TOP_OF_THE_PROGRAM.search(frames)) or "Error executing job" in introduction or "what(): " in line


def severity(entry: Entry, evidence: Evidence, phrase_end: int) -> Severity:
    """Return how serious the line's wording and its traceback make a known failure."""
    start = evidence.line[:phrase_end]
    raised = bool(_EXCEPTION.search(start))
    if entry.fatal and (raised or entry.printed or re.search(CUDA, evidence.text)):
        return Severity.FINAL
    uncaught = is_uncaught(evidence.line, evidence.traceback)
    if entry.kind is Kind.HARMLESS or (_WARNING.search(start) and not (raised and uncaught)):
        return Severity.WARNING
    if uncaught or entry.between_ranks:  # NCCL's watchdog aborts the process, with no traceback of Python's.
        return Severity.FINAL
    from_a_library = entry.printed or entry.asynchronous or "CUDA error" in start or "NCCL WARN" in start
    return Severity.ERROR if raised or evidence.traceback or from_a_library else Severity.WARNING


def ends_in_an_error(traceback: str) -> bool:
    """Return True if the traceback has had its error already, so that the next line is no part of it."""
    lines = traceback.splitlines()
    frame = next((line for line in reversed(lines) if FRAME.search(line)), "")
    below = itertools.takewhile(lambda line: line is not frame, reversed(lines))
    messages = (line for line in below if not (is_source_of_frame(line, frame) or _SOURCE_CODE.search(line)))
    return any(map(_EXCEPTION.search, messages))


def unknown_error(evidence: Evidence, location: str) -> Failure | None:
    """Return the exception or the signal that a line tells of, if any."""
    line = evidence.line
    killed = _KILLED.search(line)
    match = killed or _EXCEPTION.search(line)
    if match is None or is_quotation(line, match.start()):
        return None
    traceback = "" if ends_in_an_error(evidence.traceback) else evidence.traceback
    # A job that hangs after an error, or that has run out of memory, is killed. So a kill may only follow, too.
    kind = Kind.SECONDARY if killed or _SECONDARY.search(line) or LOST_PEER.search(line) else Kind.UNKNOWN
    name = printable(without_secrets(line[0 if killed else match.start() :].strip()), 120)
    severity = Severity.FINAL if killed or is_uncaught(line, traceback) else Severity.ERROR
    return Failure(Entry(name, "", "", "", kind=kind), evidence, severity, location)
