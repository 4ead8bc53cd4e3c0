"""Adds notes to the errors that get through, with advice that fits this process.

`annotate` has the guard and its hooks. `process` gathers the facts that `_explain` may use, `install_call` writes the
call to run again with, and `advise` puts the three together.
"""
