"""`gpuguard explain`: the first real failure in a log."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence

from .._explain import scan, words

_NO_MATCH, _UNREADABLE = 1, 2
_LONGEST_QUOTE = 300


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuguard explain",
        description="Explain the first real failure in a log.",
        epilog=f"Exit status: 0 if explained, {_NO_MATCH} if nothing matched, {_UNREADABLE} if unreadable.",
    )
    parser.add_argument("log", nargs="?", default="-", metavar="LOG", help="a file; by default, standard input")
    path = parser.parse_args(arguments).log
    name = "standard input" if path == "-" else repr(path)
    try:
        with open(0 if path == "-" else path, "rb") as log:
            chunks = iter(functools.partial(log.read, scan.CHUNK_BYTES), b"")
            match = scan.first_failure(chunks)
            if match and not (log.seekable() or log.isatty()):  # or the job that writes it gets SIGPIPE
                with contextlib.suppress(KeyboardInterrupt):
                    for _ in chunks:
                        pass
    except OSError as error:
        print(f"gpuguard explain: cannot read {name}: {error.strerror}.", file=sys.stderr)
        return _UNREADABLE
    if match is None:
        print(f"gpuguard explain: {name} holds no CUDA or cache failure that gpuguard knows.", file=sys.stderr)
        return _NO_MATCH
    print(f"line {match.line_number}: {match.line[-_LONGEST_QUOTE:]}\n")
    print(words.explanation(match, in_this_process=False))
    return 0
