"""Detects values that an operator cannot accept, before torch's kernel asserts on them.

A call arrives at a hook (`eager`, `compiled` or `fused_losses`). Its operator's rule (`rules`) gives the arrays
and their valid ranges. The group's policy (`policy`) says whether the check syncs, and the `checker` runs it.
`async_findings` collects the results of the checks that did not sync. Nothing here guesses: the `reporter` passes each
finding to the diagnosis that it was given, and then to the journal.
"""
