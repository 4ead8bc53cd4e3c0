"""One file for each library that keeps a cache.

A file's name is a released value of the `caches` setting, so it must not change, and no helper module may lie here.
None of these files imports its library, because several libraries fail at import if their cache is broken.
"""
