"""The command line. Each command is a module of this package, whose `main(arguments)` returns the exit status."""

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .._status import table

_DISK_FULL = 2
_CLOSED_PIPE = 141  # A shell gives this status to a program that SIGPIPE has killed.
_COMMANDS = {
    "run": "guard a command and all its Python children",
    "doctor": "check this machine's caches, libraries and driver",
    "explain": "explain the failure that ended a job, from its log",
    "report": "merge the findings of a job's ranks, from its report folder",
    "selftest": "verify gpuguard on this machine's GPUs",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the first argument names, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(
        prog="gpuguard",
        usage="gpuguard [-h] COMMAND ...",
        description="Prevent common GPU training failures, or say exactly what went wrong.",
        epilog="commands:\n" + table([("", name, summary) for name, summary in _COMMANDS.items()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="each command has its own --help")
    # Subparsers are not used, because the other arguments belong to the command, and after `run` to the user's program.
    command = parser.parse_args(arguments[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A log or a path may hold characters that the terminal lacks.
    try:
        status = int(importlib.import_module(f"{__name__}.{command}").main(arguments[1:]))
        print(end="", flush=True)  # A write that fails must do so here, and not while Python exits.
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python would fail again when it flushes at exit.
        if error.errno == errno.EPIPE:  # The reader has seen enough, as with `| head`.
            return _CLOSED_PIPE
        remedy = "Free some space, or write elsewhere."
        print(f"gpuguard {command}: cannot write: {error.strerror}. {remedy}", file=sys.stderr)
        return _DISK_FULL
    return status
