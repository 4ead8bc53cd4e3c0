"""Finds the caches of compiled kernels that cannot work, and moves them to a folder that can.

Each file in `libraries/` describes one library's cache, as a subclass of `cache.Cache`. `repair` is the guard that
examines them at `install()`, `fallback` chooses the new folder, and `relocation` moves there. `inventory` and
`damaged_entry` only report: the first for `gpuguard doctor`, and the second in a note on an error.
"""
