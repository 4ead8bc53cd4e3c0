"""Keeps a check's `except` clauses from swallowing an exception that one of the program's signal handlers raised."""

from .._signals import comes_from_signal_handler


def pass_on_signal(error: BaseException) -> None:
    """Raise the error again if it is a signal handler's."""
    # Asking is slow. An error that came straight from C code has no frame below the one that caught it.
    if error.__traceback__ and error.__traceback__.tb_next and comes_from_signal_handler(error):
        raise error
