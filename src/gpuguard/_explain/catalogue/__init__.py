from . import asserts, builds, caches, calls, faults, gpu_memory, host, libraries, startup

_TOPICS = (asserts, builds, caches, calls, faults, gpu_memory, host, libraries, startup)
ENTRIES = tuple(entry for topic in _TOPICS for entry in topic.ENTRIES)
