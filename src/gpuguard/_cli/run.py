"""`gpuguard run`: becomes the command, in an environment that guards every Python in it."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from .. import _settings

_BOOT = os.path.join(os.path.dirname(__file__), "boot")
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127  # as shells have it


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuguard run",
        usage="gpuguard run [options] COMMAND...",
        description="Guard a command and all its Python children. Each option is a setting of install().",
        allow_abbrev=False,
    )
    for name, setting in _settings.FIELDS.items():
        form: dict[str, Any] = {"metavar": setting.metadata["metavar"]}
        if setting.type is bool:
            form = {"action": argparse.BooleanOptionalAction}
        parser.add_argument("--" + name.replace("_", "-"), help=setting.metadata["help"], **form)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program or a .py file, with its arguments")
    return parser


def _as_variable(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(int(value) if isinstance(value, bool) else value)


def _become(command: list[str], environment: dict[str, str]) -> int:
    if sys.platform == "win32":  # exec there starts a new process and abandons it
        signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the child too
        return subprocess.call([shutil.which(command[0]) or command[0], *command[1:]], env=environment)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    return os.execvpe(command[0], command, environment)


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    command = options.pop("command")
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        parser.error("name a command, as in: gpuguard run python train.py")
    try:
        given = _settings.from_arguments({name: value for name, value in options.items() if value is not None})
        if not _settings.disabled():  # a bad variable fails here, not in every child
            _settings.Settings.of(_settings.from_variables(options.keys() - given.keys()) | given)
    except ValueError as error:
        parser.error(str(error).removeprefix("gpuguard: "))

    variables = {_settings.variable(name): _as_variable(value) for name, value in given.items()}
    path = os.environ.get("PYTHONPATH")
    variables["PYTHONPATH"] = _BOOT + os.pathsep + path if path else _BOOT
    if command[0].endswith(".py") and (os.path.isfile(command[0]) or not shutil.which(command[0])):
        command.insert(0, sys.executable)
    try:
        return _become(command, {**os.environ, **variables})
    except OSError as error:
        hint = " Put variables before `gpuguard run`." * ("=" in command[0])
        print(f"gpuguard run: cannot run {command[0]!r}: {error.strerror}.{hint}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
