"""`gpuguard explain`, which lists the failures in a log, and explains the first that it knows."""

import argparse
from collections.abc import Iterator, Sequence

from .._diagnose.notes.advise import describe_briefly, explain_failure
from .._explain import log_files
from .._explain.failure import Failure
from .._explain.log_scan import first_explainable
from .._stderr import write_to_stderr
from .._text import printable

_NO_MATCH = 1
_UNREADABLE = 2


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuguard explain",
        description="List the failures in a job's log or notebook, with the first uncaught or fatal one first, and "
        f"explain it. A plain log may have any size, a compressed one {log_files.LARGEST_UNPACKED // 10**9} GB once "
        f"it is unpacked, and a notebook {log_files.LARGEST_NOTEBOOK // 10**6} MB.",
        epilog=f"Exit status: 0 if explained, {_NO_MATCH} if nothing matched, {_UNREADABLE} if unreadable.",
    )
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help="a file; by default, standard input")
    path = parser.parse_args(arguments).log
    name = "standard input" if path == "-" else printable(repr(path))
    try:
        with open(0 if path == "-" else path, "rb") as log:
            failures, caveats = log_files.read_file(log)
    except (OSError, log_files.UnreadableLog) as error:
        _complain(f"cannot read {name}: {getattr(error, 'strerror', error)}.")
        return _UNREADABLE
    for caveat in caveats:
        _complain(caveat)
    explained = first_explainable(failures)
    if explained is None:
        look = f" Look at {', '.join(map(describe_briefly, failures))}." if failures else ""
        _complain(f"{name} holds no CUDA or cache failure that gpuguard knows.{look}")
        return _NO_MATCH
    print(*_paragraphs(failures, explained), sep="\n\n")
    return 0


def _complain(text: str) -> None:
    write_to_stderr(f"gpuguard explain: {text}")


def _paragraphs(failures: list[Failure], explained: Failure) -> Iterator[str]:
    headlines = set()  # A report that is printed when it is found is repeated in the note on the error.
    for failure in failures:
        place = describe_briefly(failure) if failure.known else failure.location
        lines = [f"{failure.location if failure is failures[0] else f'Also, {place}'}: {failure.quotation}"]
        is_explained = failure is explained and failure.known
        headline, _, rest = failure.report.partition("\n")
        if not is_explained and headline not in headlines:
            lines.append(rest if headline in failure.quotation else failure.report)
        headlines.add(headline)
        if failure.also_at:
            lines.append(f"Other places include {'; '.join(failure.also_at)}.")
        yield "\n".join(filter(None, lines))
        if is_explained:
            yield str(explain_failure(failure))
        elif failure is failures[0] and not failure.report:
            yield "gpuguard does not know this error."
