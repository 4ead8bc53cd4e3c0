"""One file a cache. The file's name is its name in the `caches` setting, and nothing else lists it."""
