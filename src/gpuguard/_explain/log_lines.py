"""Tells what kind of line a line of a log is: source code, a warning, an exception, progress."""

import re

from . import own_reports as reports
from .catalogue.entry import CUDA, Entry, Rank
from .error_evidence import FRAME, Evidence
from .selection import Tone

_LAUNCHER = r"^(?:\[\w+\]: ?|\d+: )?"
_SOURCE = re.compile(
    _LAUNCHER + r"(?:"
    r"\s*-+> ?\d+ |\s{2,}\d+ (?![\w.]+Error: )[ a-z#'\"]|\s*│ +(?:❱ +)?\d+ "  # as IPython and rich number it
    r"|In ?\[\d*\]:|\s+\.\.\.:|>>> |\++ |\s*# "  # typed, traced by a shell, or a comment
    r"|>?\s*(?:(?:if|elif|raise|except|assert|return|with|and|or) |print\(|[\w.]+ = ).*['\"#]"
    r"|\s+(?:f?['\"][^'\"]*['\"](?!:)|[a-z_][\w.]*\(f?['\"])"
    r")"
)
_QUOTED_CODE = re.compile(r"['\"] (not )?in (str\(|repr\(|\w+\.args|(e|err|msg|message)\b)|match=r?['\"]")
_ADVICE = re.compile(r"\b(if you|in case|to (avoid|prevent|debug)|tip:|hint:)", re.IGNORECASE)
_WARNING = re.compile(
    r"(?<!nccl )warn(ing)?\b|\[w\d* |\b[wi]\d{4} |(?<!nccl )\binfo\b|\bdebug\b|\b[wie] (tensorflow|external)/"
    r"|\b(cuda_(driver|platform|dnn|blas|fft|diagnostics)|dso_loader)\.cc"
    r"|(bash|(?<!/sh): line \d+): nvcc: ",  # a batch script asks for its version, and goes on
    re.IGNORECASE,
)
_HANDLED = re.compile(
    r"\b(re-?try|retried|skipp(ing|ed)|fall(ing|s)? ?back|recover(ed|ing)|ignoring|continuing|trying (again|with|\d)|"
    r"(reducing|halving|lowering|decreasing) (the )?batch)",
    re.IGNORECASE,
)
_EXCEPTION = re.compile(r"(?<![\w'\"(.])(?:\w+\.)*[A-Z]\w*(?:Error|Exception)(?:: |:?$)|KeyboardInterrupt$|what\(\): ")
_NATIVE_ERROR = re.compile("CUDA error|NCCL WARN")
_ENDING = re.compile(r"DUE TO TIME LIMIT|DUE TO PREEMPTION|Segmentation fault|(^|\d )Killed\b|\.py: error: ")
_TOP_OF_THE_PROGRAM = re.compile(
    r"in <module>|in _run_module_as_main|in _bootstrap$|Cell In ?\[|<ipython-input|Error executing job", re.MULTILINE
)
_PROGRESS = re.compile(
    r"\b(epoch|step|iter|iteration|batch|loss|update)s?['\"]?[ :=\[(#]{1,3}\d|_(loss|step)\W{1,3}\d"
    r"|\d%\||\d ?(it/s|s/it)",
    re.IGNORECASE,
)
FINISHED = re.compile(r"\btraining (is )?(finished|complete|done)|\bfinished (training|successfully)", re.IGNORECASE)
_NOT_PROGRESS = re.compile(r"error:|Error|fail|abort|erminat|CANCELLED|srun:|slurmstepd|wandb:|File \"|^\s+\w.* = ")
_START = "Traceback (most recent call last)"
#: How a DataLoader, DataParallel and spawn introduce a child's traceback within their own error.
_INNER = re.compile(r"Original $|terminated with the following error:\s*\S*\s*$")
_STARTS_IN_A_LIBRARY = re.compile(r'[^"]*"[^"\n]*-packages[/\\]')
_LONGEST_MESSAGE = 16  # lines from a traceback's last frame to a line that belongs to it

#: One of these is in each line of progress, and of these in each line that `is_unknown_error`.
PROGRESS_WORDS = b"epoch step iter batch loss update %| it/s s/it finished training".split()
ERROR_WORDS = (b"Error", b"Exception", b"KeyboardInterrupt", b"DUE TO ", b"Segmentation fault", b"Killed", b"py: error")


def is_quotation(line: str, lead: str, previous: str) -> bool:
    """Whether the line only quotes an error's words. `lead` is what comes before them."""
    # Under a frame, the source is indented further, whatever a launcher puts before both.
    column = previous.find('File "')
    under_a_frame = column >= 0 and ", line " in previous and line[max(0, column - 1) : column + 2].isspace()
    return bool(
        under_a_frame
        or _SOURCE.match(line)
        or _QUOTED_CODE.search(line)
        or (_ADVICE.search(lead) and not _EXCEPTION.search(lead))
        or ("GuardWarning: " in lead and not reports.was_tolerated(line))  # it tells of what gpuguard cured
    )


def progress(line: str, previous: str) -> int:
    """How many lines of progress it is worth."""
    if not (finished := FINISHED.search(line)) and not _PROGRESS.search(line):
        return 0
    return 0 if _NOT_PROGRESS.search(line) or is_quotation(line, "", previous) else 2 if finished else 1


def traceback_above(before: str) -> str:
    """The traceback that the next line belongs to, with the few lines that introduce it."""
    last_lines = [line for line in before[-4000:].splitlines() if line.strip()][-_LONGEST_MESSAGE:]
    for index in reversed(range(len(last_lines))):
        if FRAME.search(last_lines[index]) or _START in last_lines[index]:
            start = before.rfind(_START)
            if start > 0 and _INNER.search(before[max(0, start - 160) : start]) and _START in before[:start]:
                start = before.rfind(_START, 0, start)
            return before[max(0, start - 160) :] if start >= 0 else before[-4000:]
        if progress(last_lines[index], last_lines[index - 1]):
            break
    return ""


def is_uncaught(traceback: str) -> bool:
    introduction, start, frames = traceback.rpartition(_START)
    if _START in introduction and _INNER.search(introduction[-160:]):
        return is_uncaught(introduction)
    if start and _STARTS_IN_A_LIBRARY.match(frames):  # it logged what it caught while it was imported
        frames = frames.replace("in <module>", "")
    return bool(_TOP_OF_THE_PROGRAM.search(frames)) or "Error executing job" in introduction


def is_chained(traceback: str) -> bool:
    return "above exception" in traceback.rpartition(_START)[0]


def is_unknown_error(line: str, previous: str) -> bool:
    if not (found := _EXCEPTION.search(line) or _ENDING.search(line)):
        return False
    lead = line[: found.start()]
    return not (_WARNING.search(lead) or _HANDLED.search(line) or is_quotation(line, lead, previous))


def is_ignored_at_exit(traceback: str) -> bool:
    return "Exception ignored" in traceback.rpartition(_START)[0] or "in _run_finalizers" in traceback


def tone(entry: Entry, evidence: Evidence, lead: str) -> Tone:
    """`lead` is the line as far as the end of the entry's spelling."""
    uncaught = is_uncaught(evidence.traceback) or "what(): " in lead
    raised = Tone.UNCAUGHT if uncaught else Tone.RAISED
    if entry.fatal and (entry.printed or re.search(CUDA, evidence.text) or _EXCEPTION.search(lead)):
        return raised  # nothing can handle these
    if entry.rank is Rank.WARNING or (_WARNING.search(lead) and not uncaught):
        return Tone.ASIDE
    # torch's own advice follows some errors, so a handler's words may be a few lines down.
    below = [line for line in evidence.after.split("\n", 7)[:7] if "wandb: " not in line]
    if _HANDLED.search("\n".join([evidence.line, *below])):
        return Tone.ASIDE
    # A message may have several lines, of which only the first names the exception.
    in_a_message = evidence.traceback and not lead.startswith("gpuguard: ")
    if (
        entry.printed
        or (entry.late and not entry.fatal)
        or in_a_message
        or _EXCEPTION.search(lead)
        or _NATIVE_ERROR.search(lead)
    ):
        return raised
    return Tone.MENTIONED
