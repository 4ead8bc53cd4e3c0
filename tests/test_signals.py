"""A signal handler's exception reaches the program, however the handler is written."""

import functools
import signal

import pytest

from gpuguard._guard import Guard
from gpuguard._signals import ignoring
from gpuguard._stderr import harmlessly


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def uninstalls_itself(*arguments):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise TimeoutError


class Timeout:
    def method(self, number, frame):
        del number, frame
        raise TimeoutError

    __call__ = method


HANDLERS = [
    deletes_its_arguments,
    uninstalls_itself,
    functools.partial(deletes_its_arguments),
    Timeout(),
    Timeout().method,
]


def ignore(function):
    with ignoring(Exception):
        function()


def contain(function):
    guard = Guard()
    guard.name = "checks"
    with guard.contain_internal_errors():
        function()


@pytest.mark.parametrize("shield", [contain, harmlessly, ignore])
@pytest.mark.parametrize("handler", HANDLERS)
def test_it_passes_through(handler, shield):
    previous = signal.signal(signal.SIGTERM, handler)
    with pytest.raises(TimeoutError):
        shield(lambda: signal.raise_signal(signal.SIGTERM))
    signal.signal(signal.SIGTERM, previous)


def test_an_error_of_ours_is_still_contained_while_a_handler_runs():
    finished = []

    def save_checkpoint(number, frame):
        harmlessly(lambda: 1 / 0)
        finished.append(True)

    previous = signal.signal(signal.SIGTERM, save_checkpoint)
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)
    assert finished == [True]
