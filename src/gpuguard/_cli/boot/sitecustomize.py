"""Installs gpuguard in each Python that `gpuguard run` starts, which puts this folder on PYTHONPATH.

The child may be any Python, even one that is too old for gpuguard or for annotations.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]

_own = sys.modules.pop(__name__)
try:
    __import__(__name__)  # the one that this file hides, if any
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)
    try:
        __import__("gpuguard.auto")
    except Exception as _error:
        # Without torch there is nothing to guard, and so nothing to say.
        if any(os.path.isdir(os.path.join(_entry, "torch")) for _entry in sys.path):
            sys.stderr.write("gpuguard: " + sys.executable + " runs unguarded: " + str(_error) + "\n")
