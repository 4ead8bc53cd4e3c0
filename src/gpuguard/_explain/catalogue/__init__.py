"""The failures that gpuguard can explain, one file for each topic. Their order does not matter.

They are known by their text, since CUDA has renumbered its errors. No cause or advice may quote a spelling, or a
log that holds gpuguard's note would match it again.
"""

from . import asserts, builds, caches, calls, faults, libraries, startup
from . import host_memory as memory

ENTRIES = tuple(
    entry for topic in (asserts, builds, caches, calls, faults, libraries, memory, startup) for entry in topic.ENTRIES
)
