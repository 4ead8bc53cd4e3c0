from . import asserts, builds, caches, libraries, resources, running, startup

_TOPICS = (asserts, builds, caches, running, resources, libraries, startup)
ENTRIES = tuple(entry for topic in _TOPICS for entry in topic.ENTRIES)
