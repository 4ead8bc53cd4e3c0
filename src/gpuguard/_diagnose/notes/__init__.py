"""Writes the notes for the errors that get through, with advice that fits this process.

`annotate` puts a note together, and enters the error in the journal. `process` gathers the facts that `_explain` may
use, `install_call` writes the call to run again with, and `advise` makes an explanation of the two.
"""
