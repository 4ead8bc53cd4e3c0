"""`gpuguard run` starts a command in an environment that installs gpuguard in every Python process below it.

The settings travel as GPUGUARD_* variables. `boot/` goes first on PYTHONPATH, and each Python imports the
`sitecustomize` in it as it starts.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from .. import _settings
from .._text import printable

_BOOT_FOLDER = os.path.join(os.path.dirname(__file__), "boot")
# A shell gives these exit statuses for the same two failures.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127


def main(arguments: Sequence[str]) -> int:
    """Replace this process with the command. This returns only if that fails, or on Windows."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    command = options.pop("command")
    if command[:1] == ["--"]:
        del command[0]
    if not command or not command[0]:
        parser.error("name a command, as in: gpuguard run python train.py")
    try:
        environment = _environment(options)
    except ValueError as error:
        parser.error(str(error).removeprefix("gpuguard: "))

    # A .py file is given to Python, unless it is an executable that only PATH leads to.
    if command[0].endswith(".py") and (os.path.isfile(command[0]) or not shutil.which(command[0])):
        command.insert(0, sys.executable)
    try:
        return _execute(command, environment)
    except OSError as error:
        message = f"gpuguard run: cannot run {printable(repr(command[0]))}: {error.strerror}."
        if "=" in command[0]:
            message += " Put variables before `gpuguard run`."
        print(message, file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE


def _parser() -> argparse.ArgumentParser:
    """Return a parser that has one option for each setting, in the sections that `_settings` declares."""
    parser = argparse.ArgumentParser(
        prog="gpuguard run",
        usage="gpuguard run [options] COMMAND...",
        description="Guard a command and all its Python children. Each option is a setting of install().",
        allow_abbrev=False,
    )
    for title, settings in _settings.sections().items():
        section = parser.add_argument_group(title)
        for setting in settings:
            flag = "--" + setting.name.replace("_", "-")
            if setting.type is bool:
                section.add_argument(flag, help=setting.metadata["help"], action=argparse.BooleanOptionalAction)
            else:
                section.add_argument(flag, help=setting.metadata["help"], metavar=setting.metadata["metavar"])
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program or a .py file, with its arguments")
    return parser


def _environment(options: dict[str, object]) -> dict[str, str]:
    """Return the command's environment. Raise ValueError for a bad setting, so that it fails once and not per rank."""
    given = _settings.from_arguments({name: value for name, value in options.items() if value is not None})
    if not _settings.disabled():
        # Variables are passed on in their normal form too, so that a child in another folder has the same `report`.
        given |= _settings.from_variables(options.keys() - given.keys())
        _settings.Settings.of(given)

    environment = dict(os.environ)
    for name, value in given.items():
        environment[_settings.variable(name)] = _as_variable(value)
    python_path = os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = _BOOT_FOLDER + os.pathsep + python_path if python_path else _BOOT_FOLDER
    return environment


def _as_variable(value: object) -> str:
    """Return a setting's value as it is written in a variable."""
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(int(value) if isinstance(value, bool) else value)


def _execute(command: list[str], environment: dict[str, str]) -> int:
    """Run the command in place of this process, so that its signals, streams and exit status need no forwarding."""
    if sys.platform == "win32":
        # On Windows, exec starts a new process and returns to the shell at once. So wait for a child instead, and
        # ignore Ctrl-C, which the console sends to the child too.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call([shutil.which(command[0]) or command[0], *command[1:]], env=environment)
    # Python ignores these two signals, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return os.execvpe(command[0], command, environment)
