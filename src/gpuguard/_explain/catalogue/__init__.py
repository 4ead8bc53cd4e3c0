from . import asserts, builds, caches, calls, cudnn, faults, gpu_memory, host_memory, libraries, startup

_TOPICS = (asserts, builds, caches, calls, cudnn, faults, gpu_memory, host_memory, libraries, startup)
ENTRIES = tuple(entry for topic in _TOPICS for entry in topic.ENTRIES)
