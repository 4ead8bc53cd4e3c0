"""Turns an error's text or a log into an explanation. It reads no state of the process: `_notes` passes that in.

`log_files` and `exceptions` supply lines of text. `log_scan` looks each line up in the `catalogue`, `selection` chooses
the failure that ended the job, and `render` writes the `Explanation`.
"""
