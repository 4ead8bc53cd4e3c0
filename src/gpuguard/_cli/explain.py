"""`gpuguard explain`, which finds in a log the failure that ended the job."""

import argparse
import sys
from collections.abc import Sequence

from .._diagnose.notes.advise import explain_selection
from .._explain import log_files
from .._explain.render import describe_no_answer
from .._text import printable

_NO_MATCH = 1
_UNREADABLE = 2


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuguard explain",
        description="Explain the failure that ended a job, from its log or notebook.",
        epilog=f"Exit status: 0 if explained, {_NO_MATCH} if nothing matched, {_UNREADABLE} if unreadable.",
    )
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help="a file; by default, standard input")
    path = parser.parse_args(arguments).log
    name = "standard input" if path == "-" else repr(path)
    try:
        with open(0 if path == "-" else path, "rb") as log:
            selection = log_files.read_file(log)
    except (OSError, log_files.UnreadableLog) as error:
        print(f"gpuguard explain: cannot read {name}: {getattr(error, 'strerror', error)}.", file=sys.stderr)
        return _UNREADABLE
    failure = selection.failure
    if failure is None:
        print(f"gpuguard explain: {describe_no_answer(selection, name)}", file=sys.stderr)
        return _NO_MATCH
    print(f"{failure.location}: {printable(failure.evidence.line.strip())}\n\n{explain_selection(selection)}")
    return 0
