"""Puts the error that ends a rank into the "Root Cause" block of torchrun's summary.

torchrun gives each rank the path of a file, and shows the one with the earliest timestamp. The format is that of
torch.distributed.elastic.multiprocessing.errors.ErrorHandler, which is not used because it overwrites the file in
place: a launcher that reads it half written raises.
"""

import contextlib
import json
import multiprocessing
import os
import time
import traceback

from .._explain import exceptions
from .._explain.error_notes import Note, uncaught_error
from .._text import without_secrets


def claim_root_cause() -> None:
    """Write torchrun's error file if there is none, and an error that gpuguard raised or explained ends this rank."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    is_worker = multiprocessing.parent_process() is not None  # A DataLoader's workers inherit the variable.
    error = uncaught_error()
    if not path or is_worker or error is None or os.path.exists(path):
        return
    if not exceptions.has_been_noted(error, Note) or exceptions.only_lost_its_peer(error):
        return
    message = without_secrets("".join(traceback.format_exception_only(error)).strip())
    details = {
        "py_callstack": without_secrets("".join(traceback.format_exception(error))),
        # Timestamps are whole seconds, and a rank that only lost its peer must not win a tie.
        "timestamp": str(int(time.time()) - 1),
    }
    draft = f"{path}.{os.getpid()}"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            json.dump({"message": {"message": message, "extraInfo": details}}, file)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(draft)
