"""`gpuguard explain`: the failure that ended a job, from its log."""

import argparse
import sys
from collections.abc import Sequence

from .._explain import log_files as logs
from .._explain import render as words

_NO_MATCH, _UNREADABLE = 1, 2
_LONGEST_QUOTE = 300


def _shortened(line: str) -> str:
    half = _LONGEST_QUOTE // 2
    line = line.lstrip("\ufeff ").rstrip()
    return line if len(line) <= _LONGEST_QUOTE else f"{line[:half]} ... {line[-half:]}"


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
            verdict = logs.read(log)
    except (OSError, logs.UnreadableLog) as error:
        print(f"gpuguard explain: cannot read {name}: {getattr(error, 'strerror', error)}.", file=sys.stderr)
        return _UNREADABLE
    if not (match := verdict.best):
        text = f"{name} holds no CUDA or cache failure that gpuguard knows."
        if outlived := verdict.outlived:
            text = (
                f"no CUDA or cache failure that gpuguard knows ended the job in {name}. It went on after "
                f"{outlived.place} ({outlived.entry.name})."
                + " But if that progress was only written late, this error was the cause." * outlived.in_doubt
                + " Pipe that line in alone to have it explained." * (not outlived.report)
            )
        print(f"gpuguard explain: {text}", file=sys.stderr)
        return _NO_MATCH
    print(f"{match.place}: {_shortened(match.evidence.line)}\n\n{words.explanation(match)}")
    return 0
