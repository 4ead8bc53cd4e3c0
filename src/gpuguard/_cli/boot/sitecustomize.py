"""Installs gpuguard in each Python that `gpuguard run` starts, which puts this folder on PYTHONPATH.

The child may be any Python, even one that is too old for gpuguard. So this file has no annotations or f-strings.
"""

import os
import sys

# The program should see the sys.path that it would have had without gpuguard.
_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _here]

# Python imports only one sitecustomize, so run the one that this file hides, if there is one.
_own = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)
    try:
        __import__("gpuguard.auto")
    except Exception as _error:
        # A Python without torch, such as a system tool's, has nothing to guard and needs no warning.
        if any(os.path.isdir(os.path.join(_entry, "torch")) for _entry in sys.path):
            sys.stderr.write("gpuguard: " + sys.executable + " runs unguarded: " + str(_error) + "\n")
