"""Notices a NaN or an infinity in a loss or a gradient. `_diagnose.nan` says where it began.

At every step `nan_guard` reads the loss, with the help of `losses`. Deferred and record mode
add `late_losses`, and nan="raise" adds `gradient_check` and `node_hook`. The other modules read an autograd graph, for
those two and for the diagnosis.
"""
