"""Turns an error's text or a log into an explanation.

`log_files` and `exceptions` supply lines of text. `log_scan` looks each line up in the `catalogue`, `failure_list` puts
a log's failures in order, and `render` writes the `Explanation`.
"""
