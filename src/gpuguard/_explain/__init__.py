"""Finds the known failures in an error or a log.

`log_files` and `exceptions` supply text. `log_scan` looks each line up in the `catalogue`, and puts a log's failures
in order. `_diagnose.notes.advise` then writes the `Explanation`.
"""
