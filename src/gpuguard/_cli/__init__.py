"""The command line. Each command is a module of this package with `main(arguments) -> exit status`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from .._status import table

_COMMANDS = {
    "run": "guard a command and all its Python children",
    "doctor": "check this machine's caches, libraries and driver",
    "explain": "explain the first failure in a log",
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
    return int(importlib.import_module(f"{__name__}.{command}").main(arguments[1:]))
