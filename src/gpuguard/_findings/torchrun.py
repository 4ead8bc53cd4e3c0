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

from .._errors import NonFiniteError, OutOfRangeError
from .._text import without_secrets

_VARIABLE = "TORCHELASTIC_ERROR_FILE"


def claim_root_cause(error: BaseException) -> None:
    """Write torchrun's error file, unless there is one. Call it only for an uncaught error that began on this rank."""
    path = os.environ.get(_VARIABLE)
    is_worker = multiprocessing.parent_process() is not None  # A DataLoader's workers inherit the variable.
    if not path or is_worker or os.path.exists(path):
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


def claim_if_raised_by_gpuguard(error: BaseException | None) -> None:
    """Claim the root cause if the error is one of gpuguard's own."""
    is_internal_class = type(error).__module__.startswith("gpuguard.")
    if error is not None and (isinstance(error, OutOfRangeError | NonFiniteError) or is_internal_class):
        claim_root_cause(error)
