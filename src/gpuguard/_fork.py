"""Keeps what a forked child has inherited from being freed there."""

import ctypes


def never_free(inherited: object) -> None:
    """Keep an object, and all that it refers to, alive until the process is gone.

    Freeing a CUDA tensor or pinned memory may call CUDA, and in a forked child that call aborts the process. So a
    guard's `after_fork` passes its old state here before it replaces it. A global list would not do, since Python
    clears those at exit.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
