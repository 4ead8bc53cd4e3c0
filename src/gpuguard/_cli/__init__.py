"""The command line. Each command is a module of this package with `main(arguments) -> exit status`."""

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .._status import table

_CLOSED_PIPE, _NO_ROOM = 141, 2  # the first as shells have it
_COMMANDS = {
    "run": "guard a command and all its Python children",
    "doctor": "check this machine's caches, libraries and driver",
    "explain": "explain the failure that ended a job, from its log",
    "selftest": "verify gpuguard on this machine's GPUs",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(
        prog="gpuguard",
        usage="gpuguard [-h] COMMAND ...",
        description="Prevent common GPU training failures, or say exactly what went wrong.",
        epilog="commands:\n" + table([("", *row) for row in _COMMANDS.items()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="each has its own --help")
    # The rest belongs to the command, and after `run` to the user's program.
    command = parser.parse_args(arguments[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # logs and paths may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="replace")
    try:
        status = int(importlib.import_module(f"{__name__}.{command}").main(arguments[1:]))
        print(end="", flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again when it flushes at exit
        if error.errno == errno.EPIPE:  # as after `| head`
            return _CLOSED_PIPE
        print(
            f"gpuguard {command}: cannot write: {error.strerror}. Free some space, or write elsewhere.", file=sys.stderr
        )
        return _NO_ROOM
    return status
