"""Recognises a lost CUDA context. Detectors import this, so it loads the catalogue only once there is an error."""


def is_sticky_error(error: BaseException) -> bool:
    """Return True if the exception shows that the CUDA context is lost."""
    from .exceptions import find_failure

    failure = find_failure(error)
    return failure is not None and failure.entry.fatal
